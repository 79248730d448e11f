"""Reads what the project's Rust and Python modules use. A module or a name is a tuple of its path's parts."""

import ast
import graphlib
from collections import defaultdict

import tree_sitter
import tree_sitter_rust

_RUST = tree_sitter.Parser(tree_sitter.Language(tree_sitter_rust.language()))
_COMMENTS = ("line_comment", "block_comment")
_PATH_STARTS = ("crate", "$crate", "super")


def _has_error(node):
    """The grammar lacks wasm-bindgen's `pub type T;`, which is only in `extern` blocks. Their tokens are still read."""
    if not node.has_error or node.type == "foreign_mod_item":
        return False
    return node.is_error or node.is_missing or any(map(_has_error, node.children))


def parse_rust(file):
    root = _RUST.parse(file.read_bytes()).root_node
    assert not _has_error(root), f"tree-sitter cannot parse {file}"
    return root


def tokens(node):
    """Its tokens, those in macros too. A string is one token, and a comment is none."""
    if node.type in _COMMENTS:
        return []
    if not node.children or node.type.endswith("string_literal"):
        return [node.text.decode()]
    return [token for child in node.children for token in tokens(child)]


def _used_names(node, prefix=()):
    """`a::{b, c::d as e}` as the paths (a, b) and (a, c, d), with the names b and e."""
    field = node.child_by_field_name
    if node.type == "use_list":
        for child in node.named_children:
            yield from _used_names(child, prefix)
    elif node.type == "scoped_use_list":
        yield from _used_names(field("list"), prefix + _parts(field("path")))
    elif node.type == "use_as_clause":
        yield prefix + _parts(field("path")), field("alias").text.decode()
    elif node.type not in _COMMENTS:
        path = prefix + _parts(node)
        yield path, path[-1]


def _parts(node):
    return tuple(token for token in tokens(node) if token not in ("::", "self")) if node else ()


def _written_paths(words):
    """Each `crate::a::b` and `super::a` among these tokens."""
    for start, word in enumerate(words):
        if word in _PATH_STARTS and words[start + 1 : start + 2] == ["::"] and words[start - 1 : start] != ["::"]:
            end = start + 1
            while words[end : end + 1] == ["::"] and words[end + 1].isidentifier():
                end += 2
            yield tuple(words[start:end:2])


def _paths(node, module):
    """The paths in the code under `node`, but for its tests. Each comes with its module and the name that it gets there."""
    is_test = False
    for child in node.children:
        if child.type == "attribute_item":
            words = tokens(child)
            is_test |= "".join(words) == "#[cfg(test)]"
            # Serde names functions in strings.
            paths = (tuple(word.strip('"').split("::")) for word in words)
            yield from ((module, path, None) for path in paths if len(path) > 1 and path[0] in _PATH_STARTS)
        elif child.type in _COMMENTS:
            continue
        elif is_test:
            is_test = False
        elif child.type == "use_declaration":
            yield from ((module, *used) for used in _used_names(child.child_by_field_name("argument")))
        elif child.type == "mod_item":
            yield from _paths(child, (*module, child.child_by_field_name("name").text.decode()))
        elif child.type in ("scoped_identifier", "scoped_type_identifier", "token_tree"):
            yield from ((module, path, None) for path in _written_paths(tokens(child)))
        else:
            yield from _paths(child, module)


def _absolute(module, path):
    if path[0] in ("crate", "$crate"):
        return path[1:]
    while path[:1] == ("super",):
        module, path = module[:-1], path[1:]
    return module + path


def rust_uses(source):
    """For each module of a crate, the paths that it uses. A name that a module passes on is traced to its own module."""
    uses, passed_on = {}, {}
    for file in source.rglob("*.rs"):
        parts = file.relative_to(source).with_suffix("").parts
        module = tuple(part for part in parts if part not in ("lib", "main", "mod"))
        if module[-1:] == ("tests",):
            continue
        uses[module] = []
        for inner, path, name in _paths(parse_rust(file), module):
            uses[module].append(_absolute(inner, path))
            if name:
                passed_on[(*inner, name)] = uses[module][-1]
    return {module: [passed_on.get(path, path) for path in paths] for module, paths in uses.items()}


def python_imports(file, package=()):
    """The paths that a file in that package imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            yield from ((*start, *(node.module.split(".") if node.module else ()), alias.name) for alias in node.names)


def python_uses(package):
    """For each module of a package, the paths that it imports."""
    uses = {}
    for file in package.rglob("*.py"):
        parts = file.relative_to(package.parent).with_suffix("").parts
        uses[parts[:-1] if file.stem == "__init__" else parts] = list(python_imports(file, parts[:-1]))
    return uses


def dependencies(uses):
    """For each module, the modules beside it that it or its submodules use."""
    graph = defaultdict(set)
    for module, paths in uses.items():
        for path in paths:
            depth = next((at + 1 for at, pair in enumerate(zip(module, path, strict=False)) if pair[0] != pair[1]), 0)
            if depth and path[:depth] in uses:
                graph["::".join(module[:depth])].add("::".join(path[:depth]))
    return graph


def cycle_in(uses):
    try:
        graphlib.TopologicalSorter(dependencies(uses)).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []
