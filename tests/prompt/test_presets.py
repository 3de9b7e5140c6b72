from pathlib import Path

import pytest

import cuecard
from cuecard import (
    Agent,
    Runner,
    Section,
    SystemPromptConfig,
    SystemPromptPreset,
    build_system_prompt,
)
from cuecard.core.prompts import estimate_tokens
from cuecard.prompt import presets

SLOTS = ["memory", "tools", "skills", "user_instructions"]


@pytest.mark.parametrize("preset", SystemPromptPreset)
def test_an_empty_slot_leaves_no_heading(preset):
    text = "\n".join(section.text for section in presets.fill(preset, "A", {}))
    for trace in ("{{", "Extra instructions", "Memory"):
        assert trace not in text
    assert estimate_tokens(text) < 150


@pytest.mark.parametrize("preset", SystemPromptPreset)
def test_slots_are_filled_once_and_not_scanned(preset):
    slots = {slot: [Section(slot, "test", f"<{slot} {{{{memory}}}}>")] for slot in SLOTS}
    filled = [s for s in presets.fill(preset, "A", slots) if s.source == "test"]
    wanted = [slot for slot in SLOTS if (preset, slot) != ("minimal", "tools")]
    assert sorted(filled, key=lambda s: SLOTS.index(s.name)) == [slots[slot][0] for slot in wanted]


def test_a_preset_section_names_the_line_it_came_from():
    slots = {slot: [Section(slot, "test", "x")] for slot in SLOTS}
    own = [s for s in presets.fill("review", "{{agent_name}}", slots) if s.name == "preset"]
    assert len(own) == 3
    for section in own:
        lines = (Path(cuecard.__file__).parents[1] / section.source.file).read_text().split("\n")
        assert [lines[line - 1] for line in section.lines] == section.text.split("\n")


def test_a_heading_moves_with_its_section():
    slots = {"memory": [Section("memory", "test", "Likes tea.", moves="anywhere")]}
    opening, heading, _ = presets.fill("reason", "A", slots)
    assert (heading.text, heading.moves, heading.heads) == ("## Memory", "anywhere", True)
    assert (opening.moves, opening.heads) == ("never", False)


def test_a_users_template_keeps_its_own_spacing():
    template = "Hi {{name}}.\n\n\n\nFacts:\n{{facts}}\n\n# None\n{{none?}}\n\nBye.\n"
    filled = presets.fill_text(template, {"name": "{{facts}}", "facts": "a\n\nb"})
    assert filled == "Hi {{facts}}.\n\n\n\nFacts:\na\n\nb\n\nBye.\n"


async def test_build_system_prompt_is_the_default_prompt():
    assert (
        build_system_prompt("Be kind.", name="Ada")
        == (await Runner(Agent("Ada", "Be kind.")).explain()).text
    )


def test_build_system_prompt_order():
    text = build_system_prompt(" Keep {this} {{tools}}\n", True, "Helper")
    assert text.startswith("Agent Name: Helper\n")
    assert text.index("manage_todo_list") < text.index("Extra instructions:")
    assert text.endswith(" Keep {this} {{tools}}\n")
    assert "manage_todo_list" not in build_system_prompt()
    assert "Extra instructions" not in build_system_prompt()


def test_config():
    assert SystemPromptConfig.from_string("x") == SystemPromptConfig(append="x")
    assert SystemPromptConfig(replace="").is_replacement
    assert not SystemPromptConfig(append="x").is_replacement
    assert SystemPromptConfig().get_mcp_prompt_name() == "default_reason_prompt"
    assert SystemPromptConfig().get_mcp_prompt_name("response") == "default_response_prompt"
    assert SystemPromptConfig(SystemPromptPreset.MINIMAL).get_mcp_prompt_name() == "minimal_prompt"
    assert SystemPromptConfig("rag_reason").get_mcp_prompt_name() == "rag_reason_prompt"
    assert SystemPromptConfig("house_style").get_mcp_prompt_name() == "house_style"
