"""An OAuth token endpoint, for one client and one refresh token."""

from .base import VEDA_TOKEN, Fake, Rejected, route

GRANT = {
    "grant_type": "refresh_token",
    "refresh_token": "refresh-token-91d0b7",
    "client_id": "veda-tests",
    "client_secret": "client-secret-3be512",
}


class OAuth(Fake):
    def is_signed_in(self, request):
        return True

    @route("POST", "/token", args=" ".join(GRANT))
    def token(self, request):
        if request.args != GRANT:
            raise Rejected(400, "invalid_grant")
        return {"access_token": VEDA_TOKEN, "token_type": "Bearer", "expires_in": 3599}
