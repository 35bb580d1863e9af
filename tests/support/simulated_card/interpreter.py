"""Makes Triton's interpreter several times faster, so that the model runner's and the sampler's own kernels can run."""

import dataclasses
import functools
from types import SimpleNamespace

import triton.language
from triton.runtime import interpreter


def speed_up():
    # The interpreter follows each integer operation with a dozen more, for an assertion that is off by default.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # It swaps its builtins into `triton.language` at each call, and back. Nothing is compiled here, so once is enough.
    swap_builtins = interpreter._patch_lang
    any_kernel = SimpleNamespace(__globals__={"tl": triton.language, "core": triton.language.core})
    swap_once = functools.cache(lambda: swap_builtins(any_kernel))
    keep_them = SimpleNamespace(restore=lambda: None)
    interpreter._patch_lang = lambda kernel: swap_once() and keep_them
