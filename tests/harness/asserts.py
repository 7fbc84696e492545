"""Makes the asserts of a script show their values, as pytest does for a module."""

import ast


def showing_values(source):
    """Each comparison in a bare assert records its operands. Lines keep their numbers."""
    lines = source.split("\n")
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Assert) or node.msg:
            continue
        for part in list(ast.walk(node.test)):
            if isinstance(part, ast.Compare):
                part.left, *part.comparators = map(_recorded, [part.left, *part.comparators])
        first, last = node.lineno - 1, node.end_lineno - 1
        before, after = (lines[first][: node.col_offset], lines[last][node.end_col_offset :])
        shown = f"{before}_seen = []; assert {ast.unparse(node.test)}, _seen{after}"
        lines[first : last + 1] = [shown, *[""] * (last - first)]
    return "\n".join(lines)


def _recorded(operand):
    return ast.parse(f"(_seen.append({ast.unparse(operand)}) or _seen[-1])", mode="eval").body
