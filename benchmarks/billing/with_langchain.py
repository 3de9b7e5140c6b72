# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "langchain==1.7.1", "langchain-openai==1.8.11", "langchain-anthropic==1.9.3",
#     "langchain-google-genai==4.6.0", "openai==3.77.0", "anthropic==2.25.0",
# ]
# ///
"""LangChain's create_agent, with its caching middleware for Claude and a marked system block.

"transient" adds the value as a last message of each request, which is not kept in the state.
"""

from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_anthropic import ChatAnthropic
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI

from .workloads import MODELS, POLICY, TOOLS, now

FORMS = ["plain", "cached", "transient"]


def start(form, name, url, long):
    if form == "plain" and long:
        return None
    policy, caching = {"type": "text", "text": POLICY}, []
    if MODELS[name] == "anthropic":
        model = ChatAnthropic(model=name, base_url=url, api_key="none", max_tokens=4096)
        policy["cache_control"] = {"type": "ephemeral", "ttl": "1h" if long else "5m"}
        caching = [AnthropicPromptCachingMiddleware(ttl=policy["cache_control"]["ttl"])]
    elif MODELS[name] == "openai":
        options = {"prompt_cache_options": {"ttl": "12h"}} if long else {}
        model = ChatOpenAI(
            model=name, base_url=f"{url}/v1", api_key="none", use_responses_api=True, **options
        )
        policy["prompt_cache_breakpoint"] = {"mode": "explicit"}
    else:
        model = ChatGoogleGenerativeAI(model=name, base_url=url, api_key="none")

    @wrap_model_call
    async def prompt(request, handler):
        content, messages = f"{POLICY}\n{now.value}", request.messages
        if form == "cached":
            content = [policy, {"type": "text", "text": now.value}]
        elif form == "transient":
            content, messages = [policy], [*messages, HumanMessage(now.value)]
        system = SystemMessage(content=content)
        return await handler(request.override(system_message=system, messages=messages))

    agent = create_agent(model, TOOLS, middleware=[prompt, *caching * (form != "plain")])

    def open_session():
        history = []

        async def turn(text):
            state = await agent.ainvoke({"messages": [*history, HumanMessage(text)]})
            history[:] = state["messages"]

        return turn

    return open_session
