"""An agent built with the OpenAI Agents SDK (pip install openai-agents). Train it with this file in env.agent."""

import agents
import openai

agents.set_tracing_disabled(True)  # or the SDK would upload each episode to OpenAI


@agents.function_tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


async def agent(row: dict, base_url: str, api_key: str, model: str) -> dict:
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        solver = agents.Agent(name="Solver", tools=[add], model=agents.OpenAIResponsesModel(model, client))
        try:
            result = await agents.Runner.run(solver, row["prompt"], max_turns=4)
        except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):  # the policy's mistakes, so they are scored
            return {"reward": 0.0, "gave_up": 1.0}
    return {"reward": float(str(row["answer"]) in result.final_output), "gave_up": 0.0}
