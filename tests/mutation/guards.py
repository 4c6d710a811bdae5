"""Finds the guards in a source file, and rewrites it so that each can be switched off."""

import ast
import re

_EXITS = (ast.Raise, ast.Return, ast.Continue, ast.Break)
_LOCK = re.compile(r"lock|holding|self\._\w+$")
_OUTWARD = re.compile(r"(\b|_)(delete|remove|unlink|rmtree|save|write|patch|kill|cancel|stop|tell|on_pod|on_node)\w*$")


def _acts_outward(statements):
    return any(
        isinstance(node, ast.Await) or (isinstance(node, ast.Call) and _OUTWARD.search(ast.unparse(node.func)))
        for statement in statements
        for node in ast.walk(statement)
    )


class _Instrumenter(ast.NodeVisitor):
    def __init__(self, path):
        self.path = path
        self.scope = []
        self.lines = {}

    def visit_FunctionDef(self, node):
        self.scope.append(node.name)
        self.generic_visit(node)
        self.scope.pop()

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_If(self, node):
        if self.scope and isinstance(node.body[-1], _EXITS):
            node.test = self._conditions(node.test, without=False)
        elif self.scope and not node.orelse and _acts_outward(node.body):
            node.test = self._conditions(node.test, without=True)
        self.generic_visit(node)

    def visit_With(self, node):
        for item in node.items:
            if not item.optional_vars and _LOCK.search(
                ast.unparse(getattr(item.context_expr, "func", item.context_expr))
            ):
                item.context_expr = self._switch("lock", item.context_expr)
        self.generic_visit(node)

    visit_AsyncWith = visit_With

    def _conditions(self, test, without):
        """Switches each part of a condition that is enough to stop the function, or to hold back the step."""
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And if without else ast.Or):
            test.values = [self._conditions(part, without) for part in test.values]
        elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not) and isinstance(test.operand, ast.BoolOp):
            test.operand = self._conditions(test.operand, not without)
        else:
            return self._switch("condition", test, ast.Constant(without))
        return test

    def _switch(self, function, expression, *arguments):
        name = f"{self.path} {self.scope[-1]}: {ast.unparse(expression)}"
        while name in self.lines:
            name += " (again)"
        self.lines[name] = expression.lineno
        return ast.Call(ast.Name(f"_switch.{function}"), [ast.Constant(name), expression, *arguments], [])


def instrument(path, source):
    """Returns the rewritten source, and the line of each guard by its name."""
    tree = ast.parse(source)
    instrumenter = _Instrumenter(path)
    instrumenter.visit(tree)
    first = 1 if ast.get_docstring(tree) else 0
    tree.body.insert(first, ast.parse("from tests.mutation import switch as _switch").body[0])
    return ast.unparse(tree), instrumenter.lines
