"""What tokens cost, from the prices that ship with the `prices` extra. Never goes online."""

from cuecard.core.messages import Usage

_SELLERS = {
    "openai": "openai",
    "openai-chat": "openai",
    "anthropic": "anthropic",
    "gemini": "google",
    "openrouter": "openrouter",
    "azure": "azure",
    "bedrock": "aws",
    "vertex": "google",
    "groq": "groq",
    "deepseek": "deepseek",
    "mistral": "mistral",
    "xai": "x-ai",
}
_unpriced: set[str] = set()  # looking for an unknown name takes a scan of every model


def cost_of(model_name: str, usage: Usage) -> float | None:
    """US dollars for one call; `None` without the extra, or for a model with no known price."""
    prefix, _, model = model_name.partition(":")
    if prefix not in _SELLERS or model_name in _unpriced:
        return None
    try:
        import genai_prices

        tokens = genai_prices.Usage(
            input_tokens=usage.input,
            output_tokens=usage.output,
            cache_read_tokens=usage.cache_read,
            cache_write_tokens=usage.cache_write - usage.cache_write_long,
        )
        price = genai_prices.calc_price(tokens, model, provider_id=_SELLERS[prefix])
    except LookupError:
        _unpriced.add(model_name)
        return None
    except (ImportError, ValueError):  # ValueError: counts that do not add up
        return None
    # A write for the longer lifetime costs twice as much as input, and was counted as input once.
    again = cost_of(model_name, Usage(usage.cache_write_long)) if usage.cache_write_long else 0
    return float(price.total_price) + (again or 0)


def cost_of_miss(model_name: str, tokens: int, usage: Usage) -> float | None:
    """How much more `tokens` of a call with this `usage` cost than reading them from the cache."""
    sample = 10_000  # priced at the base rate, since `tokens` may be summed over many calls
    unread = usage.input - usage.cache_read
    written = min(sample, sample * usage.cache_write // unread) if unread > 0 else 0
    long = written if usage.cache_write_long else 0
    paid = cost_of(model_name, Usage(sample, cache_write=written, cache_write_long=long))
    read = cost_of(model_name, Usage(sample, cache_read=sample))
    return None if paid is None or read is None else (paid - read) * tokens / sample
