"""The official client, unchanged. Each choice also carries what training needs."""

import os

from openai import OpenAI

url = os.environ.get("BATON_URL", "http://127.0.0.1:8000")
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("BATON_API_KEY", "none"))
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "What is 2 + 2?"}]

for choice in client.chat.completions.create(model=model, messages=messages, n=2, max_tokens=16).choices:
    print(repr(choice.message.content))
    for span in choice.spans:
        print(f"  tokens {choice.token_ids[span['start'] : span['end']]} came from version {span['version']}")

for chunk in client.chat.completions.create(model=model, messages=messages, max_tokens=16, stream=True):
    print(chunk.choices[0].delta.content, end="", flush=True)
print()
