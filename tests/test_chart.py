import pathlib

import pytest

pytest.importorskip("matplotlib")

from benchmarks import chart

TABLES = """
### on a GPU

| workload | ours | ratio | floor | target |
| --- | ---: | ---: | ---: | ---: |
| fast | 2 | 3.50x | 1.3 | 2 |
| - its kernel | 2 |
| slow | 20 | 0.75x | 1.3 | 5 |
| without a target | 20 | 9.00x | 1.3 |  |

### on a CPU

| workload | ours | ratio | floor | target |
| --- | ---: | ---: | ---: | ---: |
| fast | 2 | 6.00x |  | 5x |
"""


def test_the_chart_has_every_gpu_row_with_a_target():
    assert chart.read_ratios(TABLES) == {"on a GPU": [3.5, 0.75]}


def test_the_readme_chart_names_every_section_of_the_figures(tmp_path):
    docs = pathlib.Path(__file__).parents[1] / "docs"
    ratios = chart.read_ratios((docs / "performance.md").read_text())
    chart.draw(ratios, tmp_path / "speed.svg")
    assert len(ratios) >= 5
    for picture in (docs / "speed.svg", tmp_path / "speed.svg"):
        assert all(heading in picture.read_text() for heading in ratios)
