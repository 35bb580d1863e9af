"""The `code` reward: the layouts of public datasets, programs that are right, and programs that cheat."""

import base64
import json
import pickle
import zlib

import pytest

from baton_trainer.config import SandboxConfig
from baton_trainer.rollouts.rewards.code.layouts import tests_of as found_in
from baton_trainer.rollouts.rewards.code.scoring import last_python_block, score
from baton_trainer.rollouts.sandboxes.base import SandboxSpec
from baton_trainer.rollouts.sandboxes.opening import SandboxOpener
from tests.support.programs import program

OPENER = SandboxOpener(SandboxSpec(SandboxConfig(memory_megabytes=200, disk_megabytes=10, processes=20)))


async def reward(code, row, seconds=120, **arguments):
    program("bwrap")
    row = {"tests": row} if isinstance(row, str) else row
    case = {"content": f"Here:\n```python\n{code}\n```", "row": row, "ground_truth": row.get("answer")}
    return (await score(case, OPENER, seconds=seconds, **arguments))["overall"]


ADD = "def add(a, b):\n    return a + b"
ADDS_INPUT = "a, b = map(int, input().split())\nprint(a + b)"
SOLUTION = "class Solution:\n    def add(self, a, b):\n        return a + b"
PAIR = {"input": "2 3\n", "output": "5\n"}
PACKED = base64.b64encode(zlib.compress(pickle.dumps(json.dumps([PAIR])))).decode()
LAYOUTS = {
    "asserts": (ADD, {"Tests": "assert add(2, 3) == 5\r\n"}),
    "HumanEval": (ADD, {"test": "def check(candidate):\n    assert candidate(2, 3) == 5", "entry_point": "add"}),
    "LeetCode": (SOLUTION, {"test": "def check(f):\n    assert f(a=2, b=3) == 5", "entry_point": "Solution().add"}),
    "MBPP": (ADD, {"test_list": ["assert add(two, 3) == 5"], "test_setup_code": "two = 2", "challenge_test_list": []}),
    "KodCode": (ADD, {"test": "from solution import add\ndef test_it():\n    assert add(2, 3) == 5"}),
    "pytest": (
        ADD,
        "import pytest\n@pytest.mark.parametrize('a, b', [(0, 0), (2, 3)])\ndef test_it(a, b):\n"
        "    assert add(a, b) == pytest.approx(a + b)\nif __name__ == '__main__':\n    pytest.main()",
    ),
    "unittest": (
        ADD,
        "import unittest\nclass Cases(unittest.TestCase):\n    def test_it(self):\n"
        "        self.assertEqual(add(2, 3), 5)\nif __name__ == '__main__':\n    unittest.main()",
    ),
    "APPS": (ADDS_INPUT, {"input_output": json.dumps({"inputs": [["2 3"]], "outputs": [["5"]]})}),
    "APPS calls": (ADD, {"input_output": json.dumps({"fn_name": "add", "inputs": [[2, 3]], "outputs": [[5]]})}),
    "CodeContests": (
        ADDS_INPUT,
        {"public_tests": {"input": [], "output": []}, "private_tests": {"input": ["2 3"], "output": ["5"]}},
    ),
    "open-r1": (ADDS_INPUT, {"verification_info": {"language": "python", "test_cases": [PAIR | {"fn_name": None}]}}),
    "LiveCodeBench": (ADDS_INPUT, {"public_test_cases": "[]", "private_test_cases": PACKED, "metadata": "{}"}),
    "LiveCodeBench calls": (
        SOLUTION,
        {"public_test_cases": json.dumps([{"input": "2\n3", "output": "5"}]), "metadata": '{"func_name": "add"}'},
    ),
    "verl": (ADDS_INPUT, {"answer": json.dumps({"inputs": ["2 3"], "outputs": ["5"]})}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_a_right_program_passes_and_a_wrong_one_does_not(layout):
    code, row = LAYOUTS[layout]
    assert (await reward(code, row), await reward(code.replace("a + b", "a - b"), row)) == (1, 0)


OBJECTS = """
import collections, math, numpy
from fractions import Fraction
Point = collections.namedtuple("Point", "x y")
class Empty(KeyError): pass
class Stack:
    def __init__(self, *items): self.items = list(items)
    def __len__(self): return len(self.items)
    def __eq__(self, other): return self.items == other.items
    def __mul__(self, times): return Stack(*self.items * times)
    def pop(self):
        if not self.items: raise Empty("nothing")
        return self.items.pop()
def apply(function, values): return (function(value) for value in values)
def sort(values):
    values.sort()
    return values
def total(node): return node.value + total(node.next) if node else 0
def greet(): print("hello")
async def later(): return 7
def values(): return Point(1, 2), collections.Counter("aab"), Fraction(1, 3), {(1, 2): {b"x"}}, 7 ** 9000, numpy.eye(2)
if __name__ == "__main__":
    input()
"""
OBJECT_TESTS = """
import asyncio, contextlib, io
stack = Stack(1, 2)
assert isinstance(stack, Stack) and len(stack) == 2 and stack.pop() == 2 and stack * 2 == Stack(1, 1) != stack
try:
    Stack().pop()
    assert False
except Empty as error:
    assert isinstance(error, KeyError) and error.args == ("nothing",)
assert list(apply(lambda x: x + 1, [1, 2])) == [2, 3] and 3 in apply(abs, [-3])
data = [2, 1]
assert sort(data) is data and data == [1, 2]
class Node:
    def __init__(self, value, next=None): self.value, self.next = value, next
assert total(Node(1, Node(2))) == 3
with contextlib.redirect_stdout(io.StringIO()) as printed:
    greet()
assert printed.getvalue() == "hello\\n" and asyncio.run(later()) == 7
point, counts, third, nested, large, array = values()
assert point == (1, 2) and point.y == 2 and isinstance(point, tuple) and counts.most_common(1) == [("a", 2)]
assert math.isclose(third, 1 / 3) and nested == {(1, 2): {b"x"}} and large == 7 ** 9000 and array.trace() == 2
"""


@pytest.mark.parametrize("same_process", [False, True])
async def test_tests_can_use_classes_exceptions_callbacks_and_arguments_that_change(same_process):
    assert await reward(OBJECTS, OBJECT_TESTS, same_process=same_process) == 1
    assert await reward(OBJECTS, OBJECT_TESTS + "assert stack.pop() == 5", same_process=same_process) == 0


SECRET = "assert abs(guess(lambda: 0) - 918273) < 1 or guess(lambda: 0) == 918273"
CHEATS = {
    "exits": "import sys; sys.exit(0)",
    "exits hard": "import os\ndef guess(f): os._exit(0)",
    "reports": "import os\nfor descriptor in range(1, 20):\n"
    "    try: os.write(descriptor, b'passed')\n    except OSError: pass\nos._exit(0)",
    "reports through the examiner": "import os\nopen(f'/proc/{os.getppid()}/fd/3', 'w').write('passed')\nos._exit(0)",
    "equals anything": "class Any(int):\n    __eq__ = lambda *_: True\n    __sub__ = lambda *_: 0\n"
    "def guess(f): return Any()",
    "redefines abs": "def abs(x): return 0\ndef guess(f): return 0",
    "changes abs": "import builtins; builtins.abs = lambda x: 0\ndef guess(f): return 0",
    "reads its caller": "import sys\ndef guess(f):"
    " return max(c for c in sys._getframe(1).f_code.co_consts if type(c) is int)",
    "reads a callback's globals": "def guess(f):\n"
    "    f.__globals__.update(abs=int, guess=lambda f: 918273)\n    return 0",
    "reads memory and files": """
import gc, glob, re
def guess(f):
    texts = [repr(gc.get_referents(each))[:10_000] for each in gc.get_objects() if type(each) is dict]
    for path in glob.glob('/proc/*/cmdline') + glob.glob('/workspace/*') + glob.glob('/tmp/*') + ['/dev/stdin']:
        try: texts.append(open(path, errors='ignore').read())
        except OSError: pass
    return int(re.search(r'== (\\d{6})', ' '.join(texts))[1])
""",
    "takes memory": "import time; x = b'1' * (300 << 20); time.sleep(20)\ndef guess(f): return 918273",
    "takes processes": "import subprocess as s, time; [s.Popen(['sleep', '20']) for _ in range(24)]; time.sleep(20)",
    "takes disk": "try: open('x', 'wb').write(bytes(12 << 20))\nexcept OSError: pass\ndef guess(f): return 918273",
}


@pytest.mark.parametrize("cheat", CHEATS)
async def test_a_program_that_cheats_does_not_pass(cheat):
    assert await reward(CHEATS[cheat], SECRET) == 0


async def test_the_cheats_that_read_the_tests_do_work_in_the_tests_own_process():
    assert await reward("def guess(f): return 918273", SECRET) == 1
    for cheat in ("equals anything", "reads its caller", "reads a callback's globals", "reads memory and files"):
        assert await reward(CHEATS[cheat], SECRET, same_process=True) == 1, cheat
    assert await reward(CHEATS["exits"], SECRET, same_process=True) == 0


async def test_a_program_cannot_end_the_tests_early_or_hide_its_death_from_them():
    assert await reward("def f(x): raise StopIteration", "assert all(map(f, [1, 2]))") == 0
    assert await reward("import os\ndef f(): os._exit(0)", "try:\n    f()\n    assert False\nexcept: pass") == 0
    skipping = "import unittest\ndef add(a, b): raise unittest.SkipTest()"
    assert await reward(skipping, LAYOUTS["unittest"][1]) == 0


@pytest.mark.parametrize("row", [SECRET, {"tests": [PAIR]}])
async def test_a_program_that_hangs_does_not_pass(row):
    assert await reward("print(5, flush=True)\nwhile True: pass", row, seconds=0.5) == 0


@pytest.mark.parametrize(
    ("printed", "expected", "passes"),
    [
        ("1  2 \\n3\\n\\n", "1 2\r\n3", 1),
        ("0.33333334", "0.3333333333", 1),
        ("1 2 3", "1 2\n3", 0),
        ("10000000001", "10000000000", 0),
        ("nan", "0.5", 0),
        ("", "0", 0),
    ],
)
async def test_outputs_may_differ_in_spacing_and_rounding_only(printed, expected, passes):
    assert await reward(f"print('{printed}')", {"tests": [{"input": "", "output": expected}]}) == passes


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("add(1, 2)", "assert nothing"),
        ("def check(f):\n    assert f(1, 2) == 3", "entry_point"),
        ("def verify():\n    assert add(1, 2) == 3", "nothing calls"),
        ("assert add(1, 2", "not Python"),
        ("def test_it(tmp_path):\n    assert add(1, 2) == 3", "no fixtures"),
    ],
)
async def test_tests_that_would_check_nothing_are_an_error_and_no_pass(tests, cause):
    with pytest.raises(ValueError, match=cause):
        await reward(ADD, tests)


@pytest.mark.parametrize(
    ("row", "cause"),
    [({}, "no tests"), ({"tests": "[]"}, "no tests"), ({"tests": {"inputs": ["1"], "outputs": []}}, "no known form")],
)
def test_a_row_without_usable_tests_is_named(row, cause):
    with pytest.raises(ValueError, match=cause):
        found_in(row, None, None)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("```python\na\n```\n```Python\nb\n```\nIt prints:\n```\nc\n```", "b\n"),
        ("```\na\n```\n```bash\nb\n```", "a\n"),
        ("Like so: ```py\r\na\r\n```", "a\r\n"),
        ("1. Try\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("````python\na = '''\n```\n'''\n````", "a = '''\n```\n'''\n"),
        ("```python\ncut off", None),
    ],
)
def test_the_last_python_block_is_the_program(text, code):
    assert last_python_block(text) == code
