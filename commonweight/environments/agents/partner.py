"""The other side of one episode: it gives the prompt, makes the calls and answers the model."""

from collections.abc import Sequence

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry

from commonweight.environments.agents.calls import Call
from commonweight.environments.agents.toolbox import Tool, Toolbox
from commonweight.environments.rows import Message
from commonweight.errors import RewardError, UsageError


class Partner:
    """This one has tools and nothing to say: the first reply that calls none is the answer."""

    def __init__(self, prompt: list[Message], toolboxes: Sequence[Toolbox], own_tools: Sequence[Tool] = ()) -> None:
        self.prompt = prompt
        self.counts: dict[str, int] = {}
        self._toolboxes = {tool.name: toolbox for toolbox in toolboxes for tool in toolbox.tools}
        self.tools: dict[str, Tool] = {}
        for tool in [*own_tools, *(tool for toolbox in toolboxes for tool in toolbox.tools)]:
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise UsageError(f"Two tools are named {tool.name!r}; rename one of them.")

    def fault_in(self, call: Call) -> str | None:
        """What the model must be told, if the call can't be made."""
        if call.name not in self.tools:
            return f"There is no tool {call.name[:100]!r}. The tools are: {', '.join(self.tools)}."
        # With an empty registry, a schema's references are never fetched.
        validator = Draft202012Validator(self.tools[call.name].parameters, registry=Registry())
        try:
            fault = best_match(validator.iter_errors(call.arguments))
        except RecursionError:
            return f"The arguments of {call.name} are nested too deeply."
        except Exception as error:  # a server's schema may be anything
            raise RewardError(f"The schema of the tool {call.name} can't be used ({error!r:.200}).") from None
        if fault is None:
            return None
        place = ".".join(map(str, fault.absolute_path)) or "the arguments"
        return f"In {place} of {call.name}: {fault.message[:300]}."

    async def call(self, call: Call) -> str:
        return await self._toolboxes[call.name].call(call.name, call.arguments)

    def hear(self, messages: Sequence[Message]) -> None:
        """Is told each message of the conversation once, as the model saw it."""

    async def respond(self, reply: str) -> str | None:
        return None

    async def end_turn(self) -> tuple[float, bool]:
        """The turn's reward, and whether the episode must end."""
        return 0.0, False

    async def reward(self, answer: str) -> float | None:
        """None leaves it to the grader."""
        return None
