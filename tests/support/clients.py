"""The official OpenAI client."""

import ssl

import openai

# Shared, since reading the system's certificates takes longer than most tests do.
_TLS = ssl.create_default_context()


def openai_client(url, **options):
    http_client = openai.DefaultAsyncHttpxClient(verify=_TLS)
    return openai.AsyncOpenAI(
        base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http_client, **options
    )
