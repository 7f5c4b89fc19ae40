import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]


def parse_package_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def iter_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_dependencies_match_imports():
    sources = [path for package in ("app", "core", "training") for path in (ROOT / package).rglob("*.py")]
    modules = {module.partition(".")[0] for path in sources for module in iter_imported_modules(path)}
    providers = packages_distributions()
    imported = {
        parse_package_name(name)
        for module in modules - sys.stdlib_module_names - {"dopplerlens"}
        for name in providers.get(module, [module])
    }
    assert set(map(parse_package_name, DEPENDENCIES)) == imported | {"timm"}  # only transformers imports it


def test_a_packed_run_has_the_same_lower_bounds():
    lines = (ROOT / "resources" / "packed" / "requirements.txt").read_text("utf-8").splitlines()
    assert {line for line in lines if not line.startswith("#")} <= set(DEPENDENCIES)
