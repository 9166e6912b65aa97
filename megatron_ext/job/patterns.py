"""The small languages of Megatron's flags for layers. Megatron evaluates them as Python, and we never do."""

import ast
import re

from megatron_ext import limits
from megatron_ext.errors import ConfigError

_MOST_CHARACTERS = 4 * limits.LAYERS


def layer_pattern(text: str, flag: str) -> int | list[int]:
    """A period, as in "2", or a 0 or 1 for each layer, as in "([0]*3+[1]*58)"."""
    try:
        if len(text) <= _MOST_CHARACTERS:
            return _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise ConfigError(f'{flag} must be a whole number, or a list such as "[0]*3+[1]*58", not {text!r:.200}.')


def _evaluate(node: ast.expr) -> int | list[int]:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    if isinstance(node, ast.List):
        items = [item for item in map(_evaluate, node.elts) if isinstance(item, int)]
        if len(items) == len(node.elts):
            return items
    if isinstance(node, ast.BinOp):
        left = _evaluate(node.left)
        right = _evaluate(node.right)
        if isinstance(node.op, ast.Add) and isinstance(left, list) and isinstance(right, list):
            return _within_limit(left + right, 1)
        if isinstance(node.op, ast.Mult) and isinstance(left, list) and isinstance(right, int):
            return _within_limit(left, right)
        if isinstance(node.op, ast.Mult) and isinstance(left, int) and isinstance(right, list):
            return _within_limit(right, left)
    raise ValueError


def _within_limit(items: list[int], times: int) -> list[int]:
    if max(1, len(items)) * times > limits.LAYERS:
        raise ValueError
    return items * times


def stages_in_layout(text: str) -> int:
    """How many stages a layout such as "Et*3|(tt|)*6mL" has, virtual ones included. Bars divide them."""
    flag = "--pipeline-model-parallel-layout"
    plain = r"[EtmL|,\s](?:\*\d{1,5})?"
    if len(text) > _MOST_CHARACTERS or not re.fullmatch(rf"(?:{plain}|\((?:{plain})+\)\*\d{{1,5}})+", text):
        raise ConfigError(f'{flag} must be like "Et*3|(tt|)*6L", not {text!r:.200}.')
    repeated = sum(group.count("|") * (int(times) - 1) for group, times in re.findall(r"\((.*?)\)\*(\d+)", text))
    return text.count("|") + repeated + 1


def window(text: str) -> tuple[int, int]:
    """The tokens that attention sees to the left and to the right, as in "4096,0"."""
    match = re.fullmatch(r"\(?\s*(-?\d{1,12})\s*,\s*(-?\d{1,12})\s*\)?", text.strip())
    if match is None:
        raise ConfigError(f'--window-size must be two whole numbers, as in "4096,0", not {text!r:.200}.')
    return int(match[1]), int(match[2])
