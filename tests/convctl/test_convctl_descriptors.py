"""convctl parses jobs from options, JSON, and MIOpenDriver and benchdnn lines as those tools do."""

import json

import pytest
from convctl_runner import Convctl
from daemon_process import ROOT

LAYER = "--x 2,4,9,8 --w 6,4,3,3"
MIOPEN = "-n 2 -c 4 -H 9 -W 8 -k 6 -y 3 -x 3"
CASES = {
    f"MIOpenDriver conv {MIOPEN} -p 1 -q 2 -u 2 -v 1 -l 1 -j 2 -m conv -g 1 -F 1 -t 1": [
        f"conv {LAYER} --stride 2,1 --padding 1,2 --dilation 1,2"
    ],
    f"./bin/MIOpenDriver convfp16 {MIOPEN} -b 1": [
        f"conv {LAYER} --dtype float16 --with-bias",
        f"conv-backward-data {LAYER} --dtype float16",
        f"conv-backward-filter {LAYER} --dtype float16",
    ],
    f"'MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convbfp16 {MIOPEN} -F 4'": [
        f"conv-backward-filter {LAYER} --dtype bfloat16"
    ],
    f"'convint8 {MIOPEN}'": [f"conv {LAYER} --dtype int8"],
    "MIOpenDriver conv -F 1": ["conv --x 100,3,32,32 --w 32,3,3,3"],
    f"MIOpenDriver conv {MIOPEN} -m trans -g 2 -u 2 -v 2 -Y 1 -F 3": [
        f"{op} --x 2,4,9,8 --w 4,3,3,3 --stride 2,2 --output-padding 1,0 --groups 2"
        for op in ("deconv", "deconv-backward-data")
    ],
    f"MIOpenDriver conv {MIOPEN} -z same -u 2 -v 2 -F 1": [
        f"conv {LAYER} --stride 2,2 --padding 1,0"
    ],
    f"MIOpenDriver conv {MIOPEN} --in_d 5 --fil_d 2 --pad_d 1 --spatial_dim 3 -F 1"
    " --in_layout NDHWC --fil_layout NDHWC --out_layout NDHWC": [
        "conv --x 2,4,5,9,8 --w 6,4,2,3,3 --padding 1,0,0 --layout nhwc --filter-layout ohwi"
    ],
    "ic4ih9oc6kh3": ["conv --x 2,4,9,9 --w 6,4,3,3 --with-bias"],
    "--dir=FWD_D g2mb1_ic4ih9iw8_oc6oh5ow4_kh3kw3_sh2sw2": [
        "conv --x 1,4,9,8 --w 6,2,3,3 --stride 2,2 --padding 1:1,0:1 --groups 2"
    ],
    "--dir=FWD_I ic4iw20oc6kw3dw1pw2": ["conv --x 2,4,20 --w 6,4,3 --padding 2 --dilation 2"],
    "--dir=BWD_W --mb=3 ic4id8od4oc6kd1sd2": [
        "conv-backward-filter --x 3,4,8,8,8 --w 6,4,1,1,1 --stride 2,2,2"
    ],
    "./benchdnn --deconv --mode=P --dt=bf16 --dir=BWD_D --stag=axb ic4iw5oc6ow12kw3sw2pw0": [
        "deconv-backward-data --x 2,4,5 --w 4,6,3 --stride 2 --output-padding 1"
        " --dtype bfloat16 --layout nhwc"
    ],
    "--dt=s8:s8:s32 --attr-post-ops=relu --matmul 2x3x4:1x4x5_nname": [
        "matmul --x 2,3,4 --w 1,4,5 --dtype int8 --out-dtype int32 --activation relu"
    ],
    "ic4ih9oc6kh3 --with-bias=false --padding 1 --dtype f16": [
        "conv --x 2,4,9,9 --w 6,4,3,3 --padding 1 --dtype float16"
    ],
    """'{"op": "conv_backward_data", "x": [2, 4, 9, 8], "w": [6, 4, 3, 3],"""
    """ "padding": [[0, 1], [2, 2]]}'""": [f"conv-backward-data {LAYER} --padding 0:1,2:2"],
    LAYER: [f"conv {LAYER}"],
}
FLAGS = [
    f"conv {LAYER} --padding same --with-bias --with-residual --activation clamp:0:6",
    f"conv {LAYER} --layout nhwc --out-layout nchw --filter-layout hwio --with-bias",
    "conv --x 1,8,6,6 --w 8,1,3,3 --groups 8 --layout nchw4 --filter-layout blocked4 --with-bias",
    "conv-backward-filter --x 1,8,6,6 --w 4,8,3,3 --layout nchw4 --filter-layout blocked4",
    "bias-backward --x 2,4,9 --layout nhwc",
    "matmul --x 3,4 --w 4,5 --with-bias",
]


@pytest.fixture
def convctl(tmp_path, daemon):
    return Convctl(tmp_path, daemon)


def get_job_titles(reports):
    return [report["job"] for report in reports]


@pytest.mark.parametrize("line", [*CASES, *FLAGS])
def test_descriptor_parses_to_expected_jobs(convctl, line):
    assert get_job_titles(convctl.run_json(f"explain {line}")) == CASES.get(line, [line])


MIXED_FORMAT_FILE = f"""\
# a comment
--dir=FWD_D
ic4ih9iw8oc6kh3kw3n"net:first*3"  # a remark

MIOpenDriver conv {MIOPEN} \\
    -F 2
conv-backward-filter {LAYER}
{{"class": "größe", "x": [2, 4, 9, 8], "w": [6, 4, 3, 3], "bias": true, "solver": "naive"}}
--reset ic4ih9iw8oc6kh3kw3"""


@pytest.mark.parametrize(
    ("line_ending", "byte_order_mark"), [("\n", ""), ("\r\n", "\ufeff"), ("\r", "")]
)
def test_job_file_accepts_mixed_formats(convctl, tmp_path, line_ending, byte_order_mark):
    (tmp_path / "jobs").write_bytes(
        (byte_order_mark + MIXED_FORMAT_FILE.replace("\n", line_ending)).encode()
    )
    reports = convctl.run_json("explain jobs")
    assert get_job_titles(reports) == [
        f"conv {LAYER}",
        f"conv-backward-data {LAYER}",
        f"conv-backward-filter {LAYER}",
        f"conv {LAYER} --with-bias",
        f"conv {LAYER} --with-bias",
    ]
    assert [report["label"] for report in reports] == ["net:first*3", "", "", "größe", ""]


@pytest.mark.parametrize("name", ["shapes", "data/cases"])
def test_project_job_files_fail_only_where_expected(convctl, name):
    path = ROOT / f"tests/{name}.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    process = convctl.run(f"explain --json --file '{path}'")
    reports = [json.loads(line) for line in process.stdout.splitlines()]
    expected_failures = [line.get("expect") == "error" for line in lines]
    assert ["error" in report for report in reports] == expected_failures
    assert process.returncode == any(expected_failures)


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("MIOpenDriver pool -n 1", '"pool" is not one of conv'),
        ("MIOpenDriver conv -n", "-n needs a value"),
        ("MIOpenDriver conv -n x", '-n: "x"'),
        ("MIOpenDriver conv -c 3 -g 2", "multiples of -g"),
        ("MIOpenDriver conv --json", "go before"),
        ("ic4ih9oc6", "ih, kh and sh must be above 0"),
        ("ic4ih9oc6kh3zz1", 'at "zz1"'),
        ("ic4ih9oc6oh2kh3ph0", "crop"),
        ("ic4id9ih9oc6kd3kh3", "both the height and the width"),
        ("ic99999999999999999999", "is above"),
        ("--dt=u8:s8:u8", '"u8" is not one of'),
        ("--attr-post-ops=sum", "only relu"),
        ('{"x": [1, 2', "malformed"),
        ('[{"x": [1, 2, 3]}]', "one object per line"),
        ('{"strides": 2}', '"strides": unknown key'),
        ('{"x": [1.5, 2, 3]}', '"x": "1.5,2,3"'),
        ("conv --x 1,2,3 stray", "stray"),
        pytest.param("x" * 70000, "longer than", id="long"),
        pytest.param("c\0o\0n\0v\0", "not UTF-8", id="utf-16"),
    ],
)
def test_invalid_line_is_reported_before_any_job_runs(tmp_path, line, expected_message):
    (tmp_path / "jobs").write_text(f"conv {LAYER}\n\n{line}\n")
    message = Convctl(tmp_path).expect_failure("bench --file jobs")
    assert message.startswith("convctl: jobs:3: ")
    assert expected_message in message


def test_labels_are_escaped(convctl, tmp_path):
    (tmp_path / "jobs").write_bytes(b"ic4ih9oc6kh3n\x1b[2J\xff")
    assert convctl.run_json("explain jobs")[0]["label"] == "\\x1b[2J\\xff"
    assert "# \\x1b[2J\\xff\n" in convctl("explain jobs")
