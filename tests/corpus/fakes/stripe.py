"""Stripe: refunds, payment intents and customers."""

from .base import FORM, Answer, Fake, Rejected, merged, require, route

LISTING = "limit starting_after created[gte] created[lte]"
CUSTOMER = "address description email metadata name phone"
INTENT = "amount currency customer description metadata"


def apply(thing, args):
    """An empty value unsets a member, and metadata is merged."""
    for name, value in args.items():
        if name == "metadata":
            patch = {key: text or None for key, text in (value or {}).items()}
            thing[name] = merged(thing[name], patch) if value else {}
        else:
            thing[name] = {"amount": int, "currency": str.lower}.get(name, lambda v: v or None)(
                value
            )
    return thing


class Stripe(Fake):
    recipe = "stripe"

    def __init__(self):
        super().__init__()
        self.first_answers = {}

    def error(self, status, message):
        kind = "api_error" if status >= 500 else "invalid_request_error"
        return Answer({"error": {"type": kind, "message": message}}, status)

    def is_withdrawn(self, thing):
        return thing.get("deleted") or thing.get("status") == "canceled"

    def has_succeeded(self, thing):
        good = ("succeeded", "requires_payment_method")
        return not thing.get("deleted") and thing.get("status", "succeeded") in good

    def parse(self, request):
        if request.body and request.headers.get_content_type() != FORM:
            raise Rejected(400, "the body must be form-encoded")
        return super().parse(request)

    def dispatch(self, request):
        key = request.method == "POST" and request.headers.get("Idempotency-Key")
        if key in self.first_answers and self.is_signed_in(request):
            body, first = self.first_answers[key]
            if body != request.body:
                raise Rejected(400, "keys can only be used with the same parameters")
            return Answer(first.body, first.status, {"Idempotent-Replayed": "true"})
        return super().dispatch(request)

    def create(self, request, kind, prefix, **members):
        id = f"{prefix}_{next(self.serial):06}"
        blank = {"id": id, "object": kind, "created": int(self.now()), "metadata": {}, **members}
        answer = Answer(self.add(request, kind, id, apply(blank, request.args)))
        if key := request.headers.get("Idempotency-Key"):
            self.first_answers[key] = request.body, answer
        return answer

    def listing(self, request, kind):
        query = request.query
        if not 1 <= int(query.get("limit", 10)) <= 100:
            raise Rejected(400, "limit is 1 to 100")
        earliest, latest = int(query.get("created[gte]", 0)), int(query.get("created[lte]", 2**40))
        items = [
            thing
            for thing in self.newest_first(kind)
            if not thing.get("deleted")
            and earliest <= thing["created"] <= latest
            and all(thing[key] == query[key] for key in query.keys() & {"charge", "payment_intent"})
        ]
        ids = [None, *(thing["id"] for thing in items)]
        if query.get("starting_after") not in ids:
            raise Rejected(400, "no such object to start after")
        found, more = self.page(
            items, ids.index(query.get("starting_after")), query.get("limit", 10)
        )
        return {"object": "list", "data": found, "has_more": bool(more)}

    @route("GET", "/v1/refunds", query=f"{LISTING} charge payment_intent")
    def list_refunds(self, request):
        return self.listing(request, "refund")

    @route("GET", "/v1/(payment_intent|customer)s", query=LISTING)
    def list_others(self, request, kind):
        return self.listing(request, kind)

    @route("GET", r"/v1/(refund|payment_intent|customer)s/(\w+)")
    def read(self, request, kind, id):
        return self.find(kind, id)

    @route("POST", "/v1/refunds", args="amount charge payment_intent reason metadata")
    def refund(self, request):
        if not request.args.keys() & {"charge", "payment_intent"}:
            raise Rejected(400, "one of charge and payment_intent is required")
        charge = {"amount": 10000, "currency": "usd", "charge": "ch_1", "payment_intent": "pi_paid"}
        return self.create(request, "refund", "re", status="succeeded", **charge)

    @route("POST", "/v1/payment_intents", args=f"{INTENT} confirm payment_method")
    def create_intent(self, request):
        require(request.args, "amount", "currency")
        is_confirmed = request.args.pop("confirm", "false") == "true"
        status = "succeeded" if is_confirmed else "requires_payment_method"
        unset = {"customer": None, "description": None}
        return self.create(request, "payment_intent", "pi", status=status, **unset)

    @route("POST", r"/v1/payment_intents/(\w+)", args=INTENT)
    def update_intent(self, request, id):
        return apply(self.open_intent(id), request.args)

    @route("POST", r"/v1/payment_intents/(\w+)/cancel", args="cancellation_reason")
    def cancel_intent(self, request, id):
        return apply(self.open_intent(id), {"status": "canceled"})

    @route("POST", r"/v1/payment_intents/(\w+)/confirm", args="payment_method")
    def confirm_intent(self, request, id):
        require(request.args, "payment_method")
        return apply(self.open_intent(id), request.args | {"status": "succeeded"})

    @route("POST", r"/v1/payment_intents/(\w+)/capture", args="amount_to_capture final_capture")
    def capture_intent(self, request, id):
        intent = self.open_intent(id)
        amount = int(request.args.get("amount_to_capture", intent["amount"]))
        intent["amount_received"] = intent.get("amount_received", 0) + amount
        if request.args.get("final_capture", "true").lower() == "true":
            intent["status"] = "succeeded"
        return intent

    def open_intent(self, id):
        intent = self.find("payment_intent", id)
        if not intent["status"].startswith("requires_"):
            raise Rejected(400, "payment_intent_unexpected_state")
        return intent

    @route("POST", "/v1/customers", args=CUSTOMER)
    def create_customer(self, request):
        unset = dict.fromkeys(set(CUSTOMER.split()) - {"metadata"})
        return self.create(request, "customer", "cus", **unset)

    @route("POST", r"/v1/customers/(\w+)", args=CUSTOMER)
    def update_customer(self, request, id):
        return apply(self.live_customer(id), request.args)

    @route("DELETE", r"/v1/customers/(\w+)")
    def delete_customer(self, request, id):
        self.live_customer(id)
        self.things["customer", id] = {"id": id, "object": "customer", "deleted": True}
        return self.things["customer", id]

    def live_customer(self, id):
        if self.find("customer", id).get("deleted"):
            raise Rejected(404, "no such customer")
        return self.things["customer", id]
