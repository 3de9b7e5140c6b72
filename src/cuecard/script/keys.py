"""The keys of each kind of block, as of Agent Script 2.9."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

# What a key holds: a kind of value, one of some texts, or a block. "*" stands for any name.
Shape: TypeAlias = (
    Literal["text", "quoted", "optional text", "flag", "number", "any"]
    | tuple[str, ...]
    | Mapping[str, "Shape"]
)

RESET = "additional_parameter__reset_to_initial_node"


class Keys:
    """The keys that Cuecard reads, and those of Salesforce alone, which are only checked.

    A `quiet` key only matters to deployment or display; an `ignored` one would change behaviour.
    Salesforce `needs` some. Unless `strict`, a key like none of these does not stop a script.
    """

    def __init__(
        self,
        read: str,
        quiet: Mapping[str, Shape] = {},
        ignored: Mapping[str, Shape] = {},
        needs: str = "",
        strict: bool = True,
    ) -> None:
        self.read, self.needs, self.strict = set(read.split()), needs.split(), strict
        self.ignored = ignored
        self.shapes = {**quiet, **ignored}


def _all(shape: Shape, names: str) -> dict[str, Shape]:
    return dict.fromkeys(names.split(), shape)


_MODEL: Shape = {"model": "text", "params": "any"}
_WAIT: Shape = {"max_wait_time_ms": "number"}
_VOICE: Shape = {
    **_all("any", "inbound outbound languages outbound_filler_sentences pronunciation_dict"),
    **_all("number", "outbound_speed outbound_stability outbound_similarity"),
    "outbound_style_exaggeration": "number",
    "session_language_switching": ("Monolingual", "Multilingual"),
    "voice_id": "text",
    "inbound_filler_words_detection": "flag",
    "inbound_keywords": {"keywords": "any"},
    "additional_configs": {
        "speak_up_config": {
            **_all("number", "speak_up_first_wait_time_ms speak_up_follow_up_wait_time_ms"),
            "speak_up_message": "text",
        },
        "endpointing_config": _WAIT,
        "beepboop_config": _WAIT,
    },
}
_CONNECTION: Shape = {
    **_all("text", "description source additional_system_instructions escalation_message"),
    **_all("text", "outbound_route_type outbound_route_name"),
    "label": "quoted",
    "adaptive_response_allowed": "flag",
    "inputs": "any",
    "reasoning": {"instructions": "text", "response_actions": "any"},
    "response_formats": {"*": {**_all("text", "label description source target"), "inputs": "any"}},
}
_ACCESS: Shape = {
    "default_agent_user": "optional text",
    "sharing_policy": {"use_default_sharing_entities": "flag", "custom_sharing_entities": "any"},
    "verified_customer_record_access": {"use_default_objects": "flag", "additional_objects": "any"},
}
_PREAMBLE = _all("flag", "strip_salesforce_instructions")  # Cuecard adds no preamble to strip

SCRIPT = Keys(
    "system config language variables knowledge start_agent topic subagent connected_subagent",
    quiet={"access": _ACCESS},
    ignored={
        "connection": _CONNECTION,
        "connections": {},
        "modality": _VOICE,
        "context": _all({"enabled": "flag"}, "memory user_profile past_conversations"),
        "model_config": _MODEL,
    },
)
SYSTEM = Keys(
    "instructions messages",
    quiet=_PREAMBLE,
    ignored={
        "recommended_prompts": {
            **_all("flag", "in_conversation welcome_screen"),
            "starter_prompts": "any",
        }
    },
)
MESSAGES = Keys("welcome error", needs="error")
CONFIG = Keys(
    f"developer_name agent_name description agent_description runtime {RESET} "
    "temperature max_tokens",
    quiet={
        **_all("text", "agent_type agent_id agent_version agent_template"),
        **_all("flag", "debug enable_enhanced_event_logs"),
        "agent_label": "quoted",
        "default_agent_user": "optional text",
        "file_upload": {
            "mode": ("auto", "managed", "disabled", "error"),
            "message": "optional text",
        },
    },
    ignored=_all("text", "company role planner_type outbound_flow user_locale"),
    strict=False,
)
RUNTIME = Keys(
    "reset_to_initial_node",
    ignored=_all("flag", "streaming thought_chunks citation groundedness"),
    strict=False,
)
LANGUAGE = Keys("default_locale additional_locales all_additional_locales adaptive", strict=False)
KNOWLEDGE: Shape = {
    **_all("text", "citations_url rag_feature_config_id"),
    "citations_enabled": "flag",
}
TOPIC = Keys(
    "description system actions before_reasoning reasoning after_reasoning",
    quiet={"label": "quoted"},
    ignored={
        "model_config": _MODEL,
        "schema": "quoted",
        "skills": {"*": {"target": "text"}},
        **_all("any", "parameters on_init on_exit"),
    },
    needs="description",
)
TOPIC_SYSTEM = Keys("instructions", quiet=_PREAMBLE)
REASONING = Keys("instructions actions")
TOOL = Keys("description label")
QUESTIONS = {"collect": "message", "ask for": "instructions"}  # the key under each statement
ACTION = Keys(
    "description target inputs outputs require_user_confirmation",
    quiet={
        **_all("text", "label source progress_indicator_message"),
        "include_in_progress_indicator": "flag",
    },
    needs="target",
    strict=False,
)
CONNECTED = Keys(
    "description target inputs",
    quiet={**_all("text", "label loading_text"), "delegate_escalation": "flag"},
    ignored={"after_response": "any"},
    needs="target",
    strict=False,
)
DECLARATION = Keys(
    "description is_required filter_from_agent is_used_by_planner complex_data_type_name",
    quiet={
        **_all("text", "label schema developer_name"),
        **_all("flag", "is_displayable is_user_input"),
        "source": "any",
        "visibility": ("Internal", "External", "internal", "external"),
    },
    strict=False,
)
# Those of them that Salesforce rejects, in each block of declarations.
NOT_IN = {
    "variables": "filter_from_agent complex_data_type_name schema developer_name is_user_input",
    "inputs": "source visibility developer_name",
    "outputs": "source visibility schema is_required is_user_input",
}
