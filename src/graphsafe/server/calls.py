"""Which tools a reply may call, and the grammar that holds it to them."""

import json

from graphsafe.engine.grammar_text import json_rule
from graphsafe.engine.params import Constraint, StructuredOutputsParams
from graphsafe.errors import InputError, blaming, brief
from graphsafe.server.bodies import ChatBody, Function, Tool, shaped


def callable_functions(body: ChatBody) -> tuple[list[Function], bool]:
    """Those that the reply may call, and whether it must."""
    functions = [tool.function for tool in shaped(body.tools or [], list[Tool], within="tools")]
    choice = body.tool_choice or "auto"
    if isinstance(choice, Tool):
        if not (functions := [it for it in functions if it.name == choice.function.name]):
            raise InputError(
                f"tool_choice names {brief(choice.function.name)}, which is not in tools", field="tool_choice"
            )
    elif choice == "required" and not functions:
        raise InputError("tool_choice is required, and there are no tools", field="tool_choice")
    return [] if choice == "none" else functions, choice not in ("none", "auto")


def call_grammar(functions: list[Function], otherwise: Constraint | None) -> StructuredOutputsParams:
    """One call of one of these, as bare JSON, or else an answer that meets the constraint."""
    rules = {}
    for index, function in enumerate(functions):
        # In JSON's own lexemes: the lexer is greedy, and a longer one would rule out the answer's brace.
        lexemes = "{", '"name"', ": ", json.dumps(function.name), ", ", '"arguments"', ": "
        opening = " ".join(map(json.dumps, lexemes))
        schema = function.parameters or {"properties": {}, "additionalProperties": False}
        rules[f"call_{index}"] = f'{opening} {json_rule({"type": "object", **schema})} "}}"'
    if otherwise and otherwise.kind != "json":
        raise InputError(f"tools go with a JSON schema, but not with a {otherwise.kind}", field="tools")
    if otherwise:
        rules["answer"] = json_rule(json.loads(otherwise.text))
    lines = ["start: " + " | ".join(rules), *(f"{name}: {rule}" for name, rule in rules.items())]
    with blaming("tools"):
        return StructuredOutputsParams(grammar="\n".join(lines))
