"""An agent that knows nothing of Baton: it drafts an answer, then is asked for the number alone."""

from openai import OpenAI

client = OpenAI()


def solve(question: str) -> str:
    messages = [{"role": "user", "content": question}]
    draft = client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message
    messages += [draft, {"role": "user", "content": "Now give only the number."}]
    return client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content
