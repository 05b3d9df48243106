import runpy
from pathlib import Path

from minicaffe.layers.registry import layer_class, layer_type_list

DOCS = Path(__file__).parents[2] / "docs"


def test_the_catalogue_is_up_to_date():
    written = runpy.run_path(str(DOCS / "generate_layers.py"))["catalogue"]()
    assert (DOCS / "layers.md").read_text("utf-8") == written, "run python docs/generate_layers.py"


def test_every_type_describes_itself():
    built_in = [cls for cls in map(layer_class, layer_type_list()) if cls.__module__.startswith("minicaffe.")]
    assert [cls.__name__ for cls in built_in if not cls.__doc__] == []
