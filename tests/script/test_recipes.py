"""A conversation through every topic of each public recipe, with mocks where no output is given.

A step is (topic, what the model does), then optionally text that its prompt must hold and the
tools that it must be offered. A step that is text ends a turn unless a hook moves on.
"""

from typing import NamedTuple

import pytest

from cuecard import Runner
from cuecard.script import load_script
from cuecard.testing import ScriptedModel, call
from tests.script.helpers import call_with_samples, offered, state_of

SAY = object()
R = "agent_router"


class Talk(NamedTuple):
    steps: list
    variables: dict = {}  # noqa: RUF012
    given: dict = {}  # noqa: RUF012
    actions: dict = {}  # noqa: RUF012


def single(route, topic, *tools, shows="", last=None, **rest):
    """Routes to one topic, calls `tools` in order, then answers."""
    return Talk([(R, route), *[(topic, tool) for tool in tools], (topic, SAY, shows, last)], **rest)


TALKS = {
    "ActionChaining": single(
        "go_to_payment_processing", "payment_processing", "set_payment_info", "make_payment",
        shows="[mock transaction_id]", variables={"receipt_sent": True, "points_awarded": 1},
    ),
    "ActionDefinitions": single(
        "begin_weather_lookup", "weather_lookup", "get_current_weather", "get_forecast",
        "send_alert", shows="[mock weather_condition]", variables={"current_temperature": 1},
    ),
    "ActionDescriptionOverrides": Talk([
        (R, "beginner_mode"),
        ("beginner_mode", "switch_to_advanced", "", ["simple_search", "switch_to_advanced"]),
        ("advanced_mode", "advanced_search", "", ["advanced_search", "switch_to_beginner"]),
        ("advanced_mode", SAY),
        (R, "contextual_mode"),
        ("contextual_search", SAY, "", ["contextual_search"]),
    ]),
    "AdvancedInputBindings": Talk([
        (R, "start_report_generation"),
        ("report_generation", "create_simple_report", "", ["create_simple_report"]),
        ("report_generation", "create_custom_report"),
        ("report_generation", "create_mixed_report"),
        ("report_generation", SAY),
    ], {"report_type": "[mock report_type]"}),
    "AdvancedReasoningPatterns": Talk([
        (R, "view_insights"),
        ("intelligent_insights", "set_user_id", "", ["set_user_id"]),
        ("intelligent_insights", SAY, "[mock loyalty_tier]"),
    ], {"user_id": "x", "churn_risk_score": 1}),
    "AfterReasoning": Talk([
        (R, "begin_conversation"),
        ("conversation", SAY, "[mock current_timestamp]"),
        (R, SAY, "'conversation'"),
        ("conversation", SAY),
    ], {"turn_count": 2}),
    "AvailableWhenFiltering": Talk([
        (R, "manage_tickets"),
        ("ticket_management", "view_ticket", "admin",
         ["view_ticket", "add_comment", "reassign_ticket", "delete_ticket"]),
        ("ticket_management", SAY, "New",
         ["view_ticket", "add_comment", "assign_ticket", "reassign_ticket", "delete_ticket"]),
    ], given={"user_role": "admin"}, actions={"view_ticket": {"ticket_status": "New"}}),
    "BidirectionalNavigation": Talk([
        (R, "general_support"),
        ("general_support", "consult_technical"),
        ("technical_specialist", "analyze_technical", "no sound"),
        ("general_support", "consult_billing"),
        ("billing_specialist", "analyze_billing", "no sound"),
        ("general_support", SAY),
    ], {"solution_provided": True, "billing_resolved": True}, {"issue_description": "no sound"}),
    "ComplexStateManagement": single(
        "begin_task_management", "task_management", "save_tasks", "calculate_stats", shows="75%",
        actions={"calculate_stats": {"stats": {"completion_rate": 75}}},
    ),
    "ConditionalLogicPatterns": single(
        "start_evaluation", "loan_evaluation", last=["calculate_ratio"],
        variables={"approval_status": "approved", "interest_rate": 8.5},
        given={"applicant_name": "Ada", "credit_score": "600", "annual_income": 50_000,
               "loan_amount": 1000, "has_collateral": "true", "employment_years": 3},
    ),
    "ContextHandling": single(
        "begin_service", "personalized_service", "log_interaction", shows="[mock name]",
        variables={"interaction_count": 2}, given={"user_id": "u1", "session_id": "s1"},
    ),
    "CustomLightningTypes": single(
        "begin_case_submission", "case_submission", "submit_case", shows="[mock case_number]",
        variables={"case_submitted": True},
    ),
    "CustomerServiceAgent": Talk([
        (R, "begin_triage"),
        ("triage", "collect_info"),
        ("triage", SAY, "[mock name]", []),
        ("resolution", SAY, "[mock top_article]", ["create_support_case"]),
    ], {"kb_article_found": True}),
    "ErrorHandling": Talk([
        (R, "start_transfer"),
        ("account_transfer",
         call("store_details", source_account="a", destination_account="b", transfer_amount=70)),
        ("account_transfer", SAY, "$25"),
    ], {"source_balance": 45}, actions={"GetAccountBalance": {"balance": 45}}),
    "EscalationPatterns": Talk(
        [(R, "support"), ("general_support", "escalate_to_human", "", ["escalate_to_human"])],
        given={"retry_count": 3},
    ),
    "ExternalAPIIntegration": single(
        "begin_integration", "api_integration", "fetch_weather", "make_payment", "check_tracking",
        shows="[mock status]", variables={"temperature": 1},
    ),
    "HelloWorld": single("begin_greeting", "greeting", last=[]),
    "InstructionActionReferences": single(
        "start", "case_management", "create_case", shows="create_case", last=["create_case"]
    ),
    "LanguageSettings": single("pass", "main_topic", shows="the locale en_US"),
    "ListVariables": Talk([
        (R, "go_to_standup"),
        ("run_standup", "advance_question", "1 of 2"),
        ("run_standup", SAY, "Tea?"),
    ], {"question_index": 1}, {"questions": '["Coffee?", "Tea?"]'}),
    "MultiStepWorkflows": Talk([
        (R, "begin_onboarding"),
        *[("onboarding", tool, "", [tool]) for tool in
          ("create_account", "setup_profile", "configure_settings", "finalize_onboarding")],
        ("onboarding", SAY),
    ], {"step": 4, "verification_token": "[mock token]", "onboarding_complete": True}),
    "MultiSubagentNavigation": Talk([
        (R, "hotel_booking", "", ["browse_hotels", "hotel_booking"]),
        ("hotel_booking", "collect_booking_info"),
        ("hotel_booking", "create_booking"),
        ("hotel_confirmation", "start_new_booking", "[mock booking_id]"),
        ("hotel_browse", SAY),
        (R, SAY, "", ["browse_hotels", "hotel_booking", "view_booking"]),
        ("hotel_browse", SAY),
    ], {"booking_confirmed": True}),
    "MultiSubagentOrchestration": Talk([
        (R, "start_booking"),
        *[step for kind in ("flight", "hotel", "car") for step in
          [("orchestrator", f"start_{kind}_booking"), (f"{kind}_booking", f"book_{kind}_action")]],
        ("orchestrator", "complete_booking", "True"),
        ("orchestrator", SAY),
    ], {"car_booked": True, "booking_complete": True}),
    "OpenGateRouter": Talk([
        (R, "start_return"),
        ("customer_authentication", SAY),
        ("customer_authentication", "verify_customer"),  # the open gate skips the router
        ("customer_authentication", SAY),
        ("product_return", "collect_return_info", "[mock customer_name]",
         ["collect_return_info", "exit_to_general"]),
        ("product_return", "submit_return"),
        ("return_confirmation", "general_questions", "[mock confirmation_number]"),
        ("general_help", SAY),
    ], {"open_gate": "", "authenticated": True}),
    "PromptTemplateActions": single(
        "generate_schedule", "schedule_generation", "generate_personalized_schedule",
        last=["generate_personalized_schedule"],
    ),
    "ReasoningInstructions": single(
        "check_order", "order_status", shows="T-77", given={"order_id": "9"},
        actions={"get_order_status": {"status": "shipped", "tracking_number": "T-77"}},
    ),
    "SafetyAndGuardrails": Talk([
        (R, "begin_data_management"),
        ("data_management", "set_record_id", "", ["set_record_id"]),
        ("data_management", "set_user_confirmation"),
        ("data_management", "check_dependencies"),
        ("data_management", "delete_record"),
        ("data_management", SAY, "", ["set_record_id", "set_user_confirmation"]),
    ], {"delete_succeeded": True}, actions={"CheckDependencies": {"count": 0}}),
    "SimpleQA": single("start_qa", "product_qa", "get_product_info", last=["get_product_info"]),
    "SubagentDelegation": Talk([
        (R, "start"),
        ("general_support", "consult_specialist"),
        ("specialist", SAY, "", ["analyze_account"]),
        ("general_support", SAY, "", ["consult_specialist"]),
    ]),
    "SystemInstructionOverrides": Talk([
        (R, "professional_mode", "versatile"),
        ("professional", "return_to_general", "formal", ["return_to_general"]),
        ("general", "go_technical", "versatile"),
        ("technical", SAY, "troubleshooting"),
        (R, "creative_mode"),
        ("creative", SAY, "brainstorming"),
    ]),
    "TemplateExpressions": single(
        "start_shopping", "shopping_assistant", "collect_info", "add_to_cart", shows="by 9.5",
        variables={"cart_total": 10.5}, actions={"AddToCart": {"new_total": 10.5}},
    ),
    "VariableManagement": single(
        "go_to_collect_information", "collect_information", "set_user_name",
        call("set_age", age="36"), shows="36", variables={"user_name": "x", "age": 36},
    ),
}  # fmt: skip


def scripted(topic, does, shows="", tools=None):
    def step(request):
        assert request.agent == topic
        assert shows in request.system
        assert tools in (None, offered(request))
        assert all(getattr(message, "status", "done") == "done" for message in request.messages)
        if isinstance(does, str):
            return call_with_samples({tool.name: tool for tool in request.offered}[does])
        return "Here you are." if does is SAY else does

    return step


def test_every_recipe_has_a_conversation(conformance):
    recipes = (conformance / "agent-script/corpus/recipes").glob("*.agent")
    assert {path.stem for path in recipes} == TALKS.keys()


@pytest.mark.parametrize("name", TALKS)
async def test_recipe(conformance, name):
    talk = TALKS[name]
    path = conformance / f"agent-script/corpus/recipes/{name}.agent"
    agent = load_script(path, actions=talk.actions, mock_actions=True)
    model = ScriptedModel([scripted(*step) for step in talk.steps])
    runner = Runner(agent, model=model)
    while len(model.requests) < len(model.steps):
        await runner.run("Please help.", session_id="s", state=talk.given)
    assert {request.agent for request in model.requests} == {a.name for a in agent.sub_agents}
    assert (await state_of(runner)).items() >= talk.variables.items()
