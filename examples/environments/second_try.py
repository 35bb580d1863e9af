"""The environment that docs/environments.md builds: a wrong answer gets a hint and another try."""

import re


async def play(task, policy, tries=3):
    chat = policy.chat()
    answer = int(task.ground_truth)
    for attempt in range(tries):
        reply = await chat.reply()
        numbers = re.findall(r"\d+", reply.text)
        if numbers and int(numbers[-1]) == answer:
            return {"overall": 1 - attempt / tries, "accuracy": 1}
        if not numbers:
            chat.add("Answer with a number.")
        else:
            chat.add("Too high. Try again." if int(numbers[-1]) > answer else "Too low. Try again.")
    return {"overall": 0, "accuracy": 0}
