"""regraft's declarations of the PJRT C API, against the headers of the CPU plug-in and of TensorFlow."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

from support.devices import cpu_plugin

OURS = Path(__file__).parents[3] / "src/backends/pjrt/abi.h"
TENSORFLOW = Path(importlib.util.find_spec("tensorflow").origin).parent


def fields_of(body):
    return re.findall(r"(\w+)(?:\)\(.*)?;", re.sub(r"//.*", "", body))


@pytest.mark.parametrize(
    ("header", "has_all_fields"),
    [(cpu_plugin().parent / "include/pjrt_c_api.h", False), (TENSORFLOW / "include/xla/pjrt/c/pjrt_c_api.h", True)],
    ids=["oldest", "newest"],
)
def test_every_field_and_function_lies_where_the_header_has_it(header, has_all_fields):
    theirs = header.read_text()
    claims = []
    for name, base, body in re.findall(
        r"(?<!>\n)^struct (\w+) : (Call|Sized)<.*?\{(.*?)\};\n\n", OURS.read_text(), re.M | re.S
    ):
        twin = f"PJRT_{name}_Args" if base == "Call" else f"PJRT_{name}"
        known = re.search(rf"struct {twin} \{{(.*?)^\}}", theirs, re.M | re.S)[1]
        for field in fields_of(body):
            if has_all_fields or re.search(rf"\b{field}\b", known):
                claims.append(f"offsetof(ours::{name}, {field}) == offsetof({twin}, {field})")
                claims.append(f"sizeof(ours::{name}::{field}) == sizeof({twin}::{field})")
        if base == "Call":
            claims.append(
                f"sizeof(ours::Api) + ours::{name}::kIndex * sizeof(void*) == offsetof(PJRT_Api, PJRT_{name})"
            )
            claims.append(f"sizeof(ours::{name}) {'==' if has_all_fields else '>='} sizeof({twin})")
    for enum, prefix in [("BufferType", "PJRT_Buffer_Type"), ("ValueType", "PJRT_NamedValue")]:
        names = re.findall(r"[A-Za-z]\w+", re.search(rf"enum class {enum} .*\{{(.*)\}}", OURS.read_text())[1])
        claims += [f"int(ours::{enum}::{name}) == {prefix}_{name}" for name in names]
    claims += [
        "ours::kResourceExhausted == PJRT_Error_Code_RESOURCE_EXHAUSTED",
        "ours::kUnimplemented == PJRT_Error_Code_UNIMPLEMENTED",
        "PJRT_HostBufferSemantics_kImmutableOnlyDuringCall == 0",
    ]
    assert len(claims) > 300
    source = f'#include "{header}"\n#include "{OURS}"\nnamespace ours = regraft::pjrt::abi;\n'
    source += "".join(f"static_assert({claim});\n" for claim in claims)
    command = ["c++", "-std=c++20", "-fsyntax-only", "-w", "-xc++", "-"]
    compiled = subprocess.run(command, input=source, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr[:2000]
