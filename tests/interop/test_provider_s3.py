"""Only a request that was signed with veda's own keys is stamped and signed again."""

import json

import pytest
from botocore.exceptions import ClientError
from providers.accounts import Bucket, aws_client
from providers.operator import EXACT, WITNESSED
from providers.servers import LOGIN, USER

pytest_plugins = ["providers.operator"]


@pytest.fixture
def bucket(minio):
    return Bucket(minio)


def test_a_request_signed_with_vedas_keys_is_stamped(operator, bucket):
    operator.admit(bucket).put("a folder/a+b=c&d.txt", "text")
    assert operator.verdicts() == [EXACT]
    assert "veda-marker" in bucket.get("a folder/a+b=c&d.txt")


@pytest.mark.parametrize(
    "keys, code",
    [
        ((USER, "wrong-secret"), "SignatureDoesNotMatch"),
        (("stranger", "secret"), "InvalidAccessKeyId"),
    ],
)
def test_a_request_with_bad_keys_gains_no_rights(operator, bucket, keys, code):
    agent = operator.admit(bucket)
    agent.sign_with(*keys)
    with pytest.raises(ClientError, match=code):
        agent.put("report", "text")
    assert bucket.state() == {}


def temporary_keys(host, actions):
    """Keys of their own from MinIO's token service, good for these actions only."""
    statement = {"Effect": "Allow", "Action": actions, "Resource": "arn:aws:s3:::*"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    return aws_client("sts", host, None, *LOGIN).assume_role(
        RoleArn="arn:minio:iam:::role/any", RoleSessionName="agent", Policy=policy
    )["Credentials"]


def agent_allowed_to(operator, bucket, *actions):
    agent, keys = operator.admit(bucket), temporary_keys(bucket.host, actions)
    agent.sign_with(keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"])
    return agent


def test_a_request_with_other_keys_is_witnessed_and_left_unstamped(operator, bucket):
    agent_allowed_to(operator, bucket, "s3:PutObject").put("report", "text")
    assert operator.verdicts() == [WITNESSED]
    assert "veda-marker" not in bucket.get("report")


def test_keys_that_may_only_read_still_cannot_write(operator, bucket):
    with pytest.raises(ClientError, match="AccessDenied"):
        agent_allowed_to(operator, bucket, "s3:GetObject").put("report", "text")
    assert bucket.state() == {}


def test_an_overwrite_that_changes_only_metadata_is_undone(operator, bucket):
    bucket.put("page", "text", Metadata={"owner": "ada"})
    before = bucket.state()
    operator.admit(bucket).put("page", "text", ContentType="text/html")
    operator.undo()
    assert bucket.state() == before


def test_a_chunked_upload_is_stamped_and_undone(operator, bucket):
    def as_over_https(context, **_):
        context["checksum"]["request_algorithm"]["in"] = "trailer"

    bucket.put("report", "old")
    before, agent = bucket.state(), operator.admit(bucket)
    agent.s3.meta.events.register("before-call.s3.PutObject", as_over_https)
    agent.put("report", "several chunks " * 200_000)
    assert operator.verdicts() == [EXACT]
    operator.undo()
    assert bucket.state() == before


def test_undo_restores_an_objects_expiry(operator, bucket):
    own, place = aws_client("s3", bucket.host, None, *LOGIN), {"Bucket": bucket.name, "Key": "page"}
    own.put_object(**place, Body=b"old", Expires="2099-01-01T00:00:00Z")
    expiry = own.head_object(**place)["Expires"]
    operator.admit(bucket).put("page", "new")
    assert operator.verdicts() == [EXACT] and "Expires" not in own.head_object(**place)
    operator.undo()
    assert own.head_object(**place)["Expires"] == expiry
