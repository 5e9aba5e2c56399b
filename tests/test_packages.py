import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [  # a package may import those of earlier layers
    {"problems"},
    {"structures"},
    {"io"},
    {"inputs", "viz"},
    {"transforms"},
    {"loading"},
    {"models"},
    {"evaluation", "checks"},
    {"lightning", "fastai_ext"},
    {"cli"},
]
HOSTS = {"lightning": "lightning", "fastai": "fastai_ext", "fastcore": "fastai_ext"}


def package_of(module):
    parts = module.split(".")
    return parts[1] if parts[0] == "lit_collate" and len(parts) > 1 else parts[0]


def imports():
    """Each import in the source: the package it stands in, the module and the name it takes."""
    for path in (*ROOT.glob("lit_collate/*/**/*.py"), *ROOT.glob("fastai_ext/*.py")):
        package = package_of(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from ((package, node.module, alias.name) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((package, alias.name, "") for alias in node.names)


def test_imports_run_one_way():
    layer = {package: number for number, packages in enumerate(LAYERS) for package in packages}
    backwards = {
        (package, module)
        for package, module, _ in imports()
        if package_of(module) != package and layer.get(package_of(module), -1) >= layer[package]
    }
    assert backwards == set()


def test_only_a_hosts_own_package_names_it():
    assert {
        (package, module)
        for package, module, _ in imports()
        if HOSTS.get(package_of(module), package) != package
    } == set()


def test_no_private_name_is_imported_from_our_own_modules():
    ours = [(m, name) for _, m, name in imports() if m.startswith(("lit_collate", "fastai_ext"))]
    assert [(module, name) for module, name in ours if name.startswith("_")] == []


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_each_host_is_imported_only_by_its_adapters():
    code = (
        "import sys, lit_collate as lc; lc.detection_collate, lc.read_dataset, lc.audit, "
        "lc.VOCMeanAP, lc.build_detector\n"
        "import lit_collate.loading.pipeline, lit_collate.loading.build\n"
        "assert not {'lightning', 'fastai'} & set(sys.modules)\n"
        "import fastai_ext.all; assert 'lightning' not in sys.modules"
    )
    result = run(code)
    assert result.returncode == 0, result.stderr


def test_the_command_line_starts_without_torch():
    result = run("import sys, lit_collate.cli; assert 'torch' not in sys.modules")
    assert result.returncode == 0, result.stderr


def test_a_missing_fastai_is_explained():
    assert (
        "lit-collate[fastai]"
        in run("import sys; sys.modules['fastai'] = None; import fastai_ext").stderr
    )
