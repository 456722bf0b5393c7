"""fetch.py LIBRARY URL: prints what is at URL, or fails. It knows of no proxy and no CA."""

import asyncio
import sys
from urllib.parse import urlsplit


def with_urllib(url):
    from urllib.request import urlopen

    return urlopen(url).read().decode()


def with_requests(url):
    import requests

    answer = requests.get(url)
    return answer.text if answer.ok else sys.exit(answer.text)


def with_httpx(url):
    import httpx

    answer = httpx.get(url)
    return answer.text if answer.is_success else sys.exit(answer.text)


def with_aiohttp(url):
    import aiohttp

    async def fetch():
        async with aiohttp.ClientSession() as session, session.get(url) as answer:
            return answer.ok, await answer.text()

    is_ok, text = asyncio.run(fetch())
    return text if is_ok else sys.exit(text)


def with_boto3(url):
    import boto3

    endpoint, bucket, key = url.rsplit("/", 2)
    session = boto3.Session("test-key", "test-secret", region_name="us-east-1")
    storage = session.client("s3", endpoint_url=endpoint)
    return storage.get_object(Bucket=bucket, Key=key)["Body"].read().decode()


def with_stripe(url):
    import stripe

    parts = urlsplit(url)
    client = stripe.StripeClient("sk_test_none", base_addresses={"api": f"https://{parts.netloc}"})
    return client.raw_request("get", parts.path).body


if __name__ == "__main__":
    library, url = sys.argv[1:]
    print(globals()[f"with_{library}"](url))
