"""Sends each operator of common/operators seeded random operands and attributes."""

import re
from string import ascii_lowercase

import convd
import numpy as np
from daemon_process import ROOT, Daemon
from operator_cases import ALL_TYPES, OperatorCase

CASES_PER_OPERATOR = 20
EDGE_INTEGERS = [-(2**63), -9, -2, -1, -1, 0, 0, 0, 1, 1, 1, 2, 2, 3, 7, 2**20, 2**40, 2**63 - 1]
EDGE_FLOATS = [-np.inf, -1.0, 0.0, 0.5, 1.0, 2.0, 1e30, np.nan]
FLOAT_ATTRIBUTES = re.compile(r"alpha|beta|bias|cubic.*|epsilon|extra.*|gamma|lambd|m..|s.*(le|ap)")
EQUATIONS = ["", "...", "ii", "ij,jk", "...i,...i->...", "a...,a...->a", "ij->ii", "a,b,c->d"]
ROW_PATTERN = re.compile(r'X\((\w+), \w+, (\d+), (\d+), ([^,]+), "([^"]+)",\s*"([^"]*)"\)')

# The operands of a valid node, where random shapes seldom give one. Each has a type and one letter
# for each axis. Equal letters are equal sizes, and a digit is that size.
SIGNATURES = {
    "Attention": "f:bhqd f:bhkd f:bhkv f:qk f:bhpd f:bhpv i:b",
    "BatchNormalization": "f:nchw f:c f:c f:c f:c",
    "CausalConvWithState": "f:bcl f:c13 f:c f:bc2",
    "DequantizeLinear": "u:nck f:c u:c",
    "GatherElements": "f:abc i:abc",
    "GatherND": "f:abc i:ak2",
    "GridSample": "f:nchw f:nyx2",
    "GroupNormalization": "f:nchw f:c f:c",
    "If": "b:1 f:ab f:c",
    "InstanceNormalization": "f:nchw f:c f:c",
    "LayerNormalization": "f:abc f:c f:c",
    "NonMaxSuppressionPadded": "f:nb4 f:ncb i:1 f:1 f:1",
    "OneHot": "i:ab i:1 f:2",
    "QuantizeLinear": "f:nck f:c u:c",
    "ReverseSequence": "f:tbc i:b",
    "RotaryEmbedding": "f:bhs4 f:p2 f:p2 i:bs",
    "Scatter": "f:ab i:kb f:kb",
    "ScatterElements": "f:ab i:kb f:kb",
    "ScatterND": "f:abc i:k2 f:kc",
    "TensorScatter": "f:bhsd f:bh1d i:b",
}
SIGNATURE_TYPES = {"b": np.bool_, "f": np.float32, "i": np.int64, "u": np.uint8}


def read_operator_rows():
    """Returns the columns of each operator, without its lowering."""
    text = "".join(path.read_text() for path in sorted(ROOT.glob("common/operators/*.h")))
    rows = ROW_PATTERN.findall(re.sub(r'"\s+"', "", text.replace("\\\n", "")))
    assert len(rows) == len(re.findall(r"\bX\([A-Z]", text))
    return rows


def choose_shape(case):
    rank = case.choose([0, 1, 1, 2, 2, 3, 3, 4, 4, 4, 5, 8])
    return [case.choose([1, 2, 2, 3, 4] if rank < 8 else [1, 2]) for _ in range(rank)]


def mutate_operand_type(case, shape, dtype):
    """Returns `shape` and `dtype`, or others."""
    shape = case.choose([shape, shape, shape, shape[1:], shape[1:2], [], choose_shape(case)])
    if shape and case.random.random() < 0.1:
        shape = [*shape]
        shape[case.random.integers(len(shape))] = 0
    return shape, case.choose([dtype, dtype, np.int64, case.choose(ALL_TYPES)])


def choose_operand_types(case, name, count):
    """Returns the shape and type of each of `count` operands."""
    if name not in SIGNATURES or case.random.random() < 0.2:
        shape, dtype = choose_shape(case), case.choose(ALL_TYPES)
        return [mutate_operand_type(case, shape, dtype) for _ in range(count)]
    sizes = {letter: case.choose([0, 1, 1, 1, 2, 2, 2, 3, 3, 5]) for letter in ascii_lowercase}
    types = [
        ([sizes[axis] if axis in sizes else int(axis) for axis in axes], SIGNATURE_TYPES[code])
        for code, axes in (operand.split(":") for operand in SIGNATURES[name].split()[:count])
    ]
    index = case.random.integers(count)
    types[index] = mutate_operand_type(case, *types[index])
    return types


def choose_integers(case, rank):
    return [case.choose(EDGE_INTEGERS) for _ in range(case.choose([0, 1, 1, 1, 2, rank, rank]))]


def choose_attributes(case, schema, rank):
    attributes = {}
    for name, _, choices in (item.partition("=") for item in schema.split()):
        if name == "equation":
            attributes[name] = case.choose(EQUATIONS)
        elif case.random.random() < max(0.5, 1 - 1 / len(schema.split())):
            continue
        elif choices:
            attributes[name] = case.choose(choices.split("|"))
        elif case.random.random() < 0.1:
            attributes[name] = choose_integers(case, rank)
        else:
            is_float = FLOAT_ATTRIBUTES.fullmatch(name)
            attributes[name] = case.choose(EDGE_FLOATS if is_float else EDGE_INTEGERS)
    return attributes


def add_mutated_operator(case, row):
    """Adds the operator of `row`, and returns its outputs."""
    name, min_count, max_count, static_mask, output_types, schema = row
    count = case.random.integers(int(min_count), min(int(max_count), 7) + 1)
    types = choose_operand_types(case, name, count)
    rank = len(types[0][0])
    base, _, shift = static_mask.partition("<<")
    inputs = []
    for index, (shape, dtype) in enumerate(types):
        if index >= int(min_count) and case.random.random() < 0.3:
            inputs.append(None)
        elif int(base, 0) << int(shift or 0) >> index & 1 and case.random.random() < 0.6:
            inputs.append(choose_integers(case, rank))
        else:
            array = np.asarray(case.random.integers(-1, 3, shape)).astype(dtype)
            inputs.append(case.add_operand(array))
    outputs = case.graph.operator(
        name,
        *inputs,
        outputs=int(case.random.integers(len(output_types))) + 1,
        opset=case.choose([11, 25]),
        **choose_attributes(case, schema, rank),
    )
    return outputs if isinstance(outputs, tuple) else (outputs,)


def test_mutated_operators_are_run_or_rejected():
    rows, run_names = read_operator_rows(), set()
    with Daemon(config="[defaults]\nmemory = 64M\n") as daemon, daemon.connect() as client:
        for seed in range(CASES_PER_OPERATOR * len(rows)):
            case, row = OperatorCase(client, seed), rows[seed % len(rows)]
            outputs = add_mutated_operator(case, row)
            try:
                case.run(outputs)
                run_names.add(row[0])
            except convd.Error as error:
                expected_codes = {"invalid_argument", "unsupported", "quota_exceeded"}
                assert error.code in expected_codes, f"{row[0]}, seed {seed}: {error}"
    assert len(run_names) > 0.8 * len(rows)
