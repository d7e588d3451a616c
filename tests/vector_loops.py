"""Reading what LLVM made of a loop."""

import re

INSTRUCTIONS = {"fma", "fabs", "sqrt", "copysign", "floor", "rint", "umin"}
INSTRUCTIONS |= {"is", "assume", "lifetime", "memset"}


def optimised_code(function):
    module = function.inspect_llvm(function.signatures[0])
    return re.search(r"^define .*?^}", module, re.MULTILINE | re.DOTALL)[0]


def assert_vectorised(function, also=frozenset()):
    code = optimised_code(function)
    assert "vector.body" in code
    assert "frem" not in code
    assert set(re.findall(r"call .*@(?:llvm\.)?(\w+)", code)) <= INSTRUCTIONS | also
