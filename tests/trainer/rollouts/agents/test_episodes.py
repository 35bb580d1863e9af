"""Long episodes: which ids a prompt keeps, what a reward sees of them, and the memory that they take."""

import json
import pickle
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from baton import Generation
from baton_trainer.rollouts import summaries
from baton_trainer.rollouts.environments.splicing import Splicer
from baton_trainer.shared_ids import PromptStore
from baton_trainer.types import Group
from tests.support import models
from tests.support.chat_models import formatter_of
from tests.support.scripted import call, in_turns

from .test_agent import ASK, TOOLS, agent

THOUGHT = "<think>\nthe theory\n</think>\n\n"
CHAT = f"""
async def play(task, policy, role):
    chat = policy.chat(tools={TOOLS})
    for turn in range(3):
        await chat.reply()
        chat.add(f"then {{turn}}", role=role)
"""
HARNESS = f"""
def solve(prompt):
    chat = [{{"role": "user", "content": prompt}}]
    for turn in range(3):
        chat.append(post("/chat/completions", messages=chat, tools={TOOLS})["choices"][0]["message"])
        chat.append({{"role": os.environ["ROLE"], "content": f"then {{turn}}"}})
        for each in chat[-2].get("tool_calls", ()):
            chat[-1]["tool_call_id"] = each["id"]
    return "the result"
"""


def played_by(player, role):
    if player == "chat":
        return {"environment": {"function": "mine.py:play", "arguments": {"role": role}}, "code": CHAT}
    return {"environment": agent(env={"ROLE": role}), "code": ASK + HARNESS}


@pytest.mark.parametrize("player", ["chat", "agent"])
@pytest.mark.parametrize(
    ("template", "thought", "role", "forks"),
    [
        ("qwen2_5", "", "user", 0),
        ("qwen2_5", "", "tool", 0),
        ("qwen3", THOUGHT, "tool", 0),
        ("qwen3", THOUGHT, "user", 2),
        ("qwen3_thinking_2507", THOUGHT.removeprefix("<think>\n"), "tool", 0),
        ("qwen3_thinking_2507", THOUGHT.removeprefix("<think>\n"), "user", 2),
    ],
)
async def test_every_prompt_is_the_templates_and_forks_only_where_that_drops_something(
    episodes, player, template, thought, role, forks
):
    said = call("add", the="other") if role == "tool" else "the answer"
    async with episodes(in_turns(thought + said), template=template, **played_by(player, role)) as fleet:
        [trajectory] = await fleet.play()
    assert trajectory.replies == 3, trajectory.score.failure
    fleet.assert_trained_as_sampled([trajectory])
    assert summaries.summarize([Group(None, [trajectory])])["response/forks"] == forks
    reply = {"role": "assistant", "content": "the answer"} | ({"reasoning_content": "the theory"} if thought else {})
    if role == "tool":
        reply |= {"content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"the": "other"}}}]}
    chat = [{"role": "user", "content": "hello"}]
    tokenizer = fleet.tokenizer
    for turn, (prompt_ids, token_ids) in enumerate(fleet.sampled):
        text = tokenizer.apply_chat_template(chat, tools=TOOLS, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(prompt_ids) == text
        assert tokenizer.encode(tokenizer.decode(token_ids), add_special_tokens=False) != token_ids
        chat += [reply, {"role": role, "content": f"then {turn}"}]


def test_splicing_adds_no_space_where_a_tokenizer_begins_each_text_with_one(tmp_path):
    letters = ["<s>", "</s>", "▁", *"abc\n"]
    backend = Tokenizer(BPE({token: index for index, token in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    models.tiny_model("llama").save_pretrained(tmp_path)
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(tmp_path)
    formatter = formatter_of(str(tmp_path))
    for sampled in (["▁", "b", "</s>"], ["▁", "b"]):
        splicer = Splicer(formatter)
        token_ids = list(map(letters.index, sampled))
        splicer.note("<s>a", Generation("", token_ids, [], "", "stop", 0, 0, 0, [], splicer.encode("<s>a")))
        assert formatter.decode_whole(splicer.encode("<s>a b</s>c")) == "<s>a b</s>c"
        assert formatter.decode_whole(splicer.encode("<s>a bc")) == "<s>a bc"


SEES = {
    "trl": "def score(completions, completion_ids, **_): note([completions[0], len(completion_ids[0])]); return [1]",
    "verl": "def score(data_source, solution_str, ground_truth, extra_info):\n    note(solution_str)\n    return 1",
}


@pytest.mark.parametrize("player", ["chat", "agent"])
@pytest.mark.parametrize("convention", SEES)
async def test_a_trl_or_verl_reward_sees_the_whole_episode(episodes, tmp_path, player, convention):
    note = f"import json\ndef note(seen): json.dump(seen, open({str(tmp_path / 'seen')!r}, 'w'))\n"
    script = in_turns(call("add", a=1), call("add", a=2), "It is 3.")
    row = {"prompt": [{"role": "user", "content": "hello"}]}
    options = played_by(player, "tool") | {"row": row, "reward": note + SEES[convention], "template": "qwen2_5"}
    async with episodes(script, **options) as fleet:
        [trajectory] = await fleet.play()
    seen = json.loads((tmp_path / "seen").read_text())
    ending = ["It is 3.", "the result"] if player == "agent" else ["It is 3."]
    if convention == "verl":
        assert seen.startswith(call("add", a=1))
        assert "<tool_response>\nthen 1\n</tool_response>" in seen
        assert seen.endswith("\n".join(ending))
        return
    messages, length = seen
    assert [message["content"] for message in messages] == ["", "then 0", "", "then 1", *ending]
    assert messages[2]["tool_calls"] == [{"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}]
    assert (messages[1]["role"], length) == ("tool", len(trajectory.segments[0].response_ids))


MEASURES = """
import gc, tracemalloc
async def play(task, policy):
    chat, held = policy.chat(), {"overall": 0}
    for turn in range(1, 41):
        await chat.reply()
        chat.add("observed " * 30)
        if turn in (1, 10, 40):
            gc.collect()
            held[str(turn)] = tracemalloc.get_traced_memory()[0]
    return held
"""


@pytest.mark.parametrize(("template", "thought"), [("qwen2_5", ""), ("qwen3", THOUGHT)])
async def test_a_conversations_memory_is_linear_in_its_tokens(episodes, template, thought):
    async with episodes(
        in_turns(thought + "ok"), {"function": "mine.py:play"}, code=MEASURES, template=template
    ) as fleet:
        fleet.script = lambda _: fleet.sampled.clear() or thought + "ok"
        tracemalloc.start()
        try:
            [trajectory] = await fleet.play()
        finally:
            tracemalloc.stop()
    held = trajectory.rewards
    # Four times the turns would take 16 times the memory if each held its prompt.
    assert held["40"] - held["1"] < 6 * (held["10"] - held["1"])


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=12))
def test_kept_prompts_behave_as_the_lists_that_they_were(prompts):
    store, nine = PromptStore(), [9]
    for plain, kept in [(prompt, store.keep(prompt)) for prompt in prompts]:
        assert (kept, len(kept), kept[-1], kept[1:], nine + kept + nine) == (
            plain,
            len(plain),
            plain[-1],
            plain[1:],
            [9, *plain, 9],
        )
        assert kept != [*plain, 0]
        assert json.dumps(list(pickle.loads(pickle.dumps(kept)))) == json.dumps(plain)
