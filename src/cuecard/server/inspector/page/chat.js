// The conversation: the stored turns, then what is still pending, and the box to write in.

import { $, fill, h, markdown, note, once } from "./dom.js";

const NEAR_END = 60; // pixels within which the log follows new text

export function drawChat(session, agent, act) {
  const { record, turns, live, preview } = session;
  const log = $("log");
  const follows = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END && !isHeld(log);
  const hasEarlier = turns[0]?.turn > record?.first_turn;
  const last = turns.at(-1);
  const context = { session, agent, act };
  const goesOn = live && live.turn <= last?.turn;
  const added = live ? [live.said && { ...live.said, unsent: !live.heard }, ...live.rows] : [];
  log.ariaBusy = Boolean(live);
  fill(
    log,
    hasEarlier &&
      h("button.earlier", { key: "earlier", onclick: act.showEarlier }, "Show earlier turns"),
    !hasEarlier &&
      preview.welcome &&
      h("div.said", { key: "welcome", dir: "auto" }, h("p", preview.welcome)),
    record &&
      !last &&
      !live &&
      !preview.welcome &&
      h("p.empty", "Say something, and watch the prompt change."),
    turns.slice(0, -1).map((one) => pastTurn(one, context)),
    last && turn({ ...last, rows: [...last.rows, ...(goesOn ? added : [])] }, context),
    live && !goesOn && turn({ turn: live.turn, rows: added }, context),
    session.notes.map(note),
    record?.approval && !(live && (live.heard || live.said)) && approval(session, act),
    record?.status === "human" && handover(session, act),
    record?.status === "ended" && note({ text: "The session has ended." }),
  );
  if (follows) log.scrollTop = log.scrollHeight;
  drawComposer(session);
}

/** Whether the reader is selecting or clicking in it, so that it must not move. */
const isHeld = (log) =>
  log.matches(":active") ||
  (!getSelection().isCollapsed && log.contains(getSelection().anchorNode));

function drawComposer({ record, live, draft, user }) {
  const whom = user ? ["the user ", h("b", { dir: "auto" }, user)] : "the user";
  const asPerson = (draft.status ?? record?.status) === "human";
  const stopping = live?.stop?.signal.aborted;
  const doing =
    live && (stopping ? "Stopping…" : live.heard ? (live.progress ?? "Working…") : "Sending…");
  fill($("whose"), asPerson ? ["You reply as a person, to ", whom] : ["You write as ", whom]);
  fill($("doing"), doing);
  $("composer").classList.toggle("human", asPerson);
  $("stop").hidden = !live?.stop || stopping;
  $("send").disabled = !record || Boolean(live);
  if ($("message").value !== draft.text) $("message").value = draft.text;
}

const pastTurn = once(turn);

function turn({ turn: number, rows }, { session, agent, act }) {
  let speaker = null;
  const shown = rows.filter(
    (row) => row && !(row.kind === "tool" && agent.quiet_tools.includes(row.name)),
  );
  const described = shown.map((row) => {
    const speaks = row.agent && row.agent !== speaker && row.kind !== "person";
    const onclick = () => act.showCallOf(row.agent, number);
    speaker = row.kind === "note" ? speaker : row.agent;
    return [
      speaks && h("button.byline", { title: "Show its prompt", onclick }, row.agent),
      row.kind === "note" ? note(row) : row.kind === "tool" ? toolCall(row, session) : said(row),
    ];
  });
  return h("div.turn", { key: `${session.address("")} ${number}` }, described);
}

function said({ kind, text, tree = [["p", {}, text]], files = [], unsent, unkept }) {
  const remark = unsent
    ? "sending…"
    : unkept
      ? "not kept"
      : kind === "person"
        ? "a person"
        : files.join(", ");
  return h(
    `div.said.${kind}.${unsent || unkept ? "unsure" : ""}`,
    markdown(tree),
    remark && h("small", remark),
  );
}

function toolCall(row, { record, live }) {
  const { status, result } = row.status ? row : (live?.results.get(row.id) ?? {});
  const runs = live?.heard && (row.isLive || !live.said); // a stored call goes on after an approval
  const open = runs ? "running" : record.approval ? "waiting" : "no result yet";
  const tag = status ?? open;
  return h(
    "details.tool",
    { key: row.id },
    h(
      "summary",
      h("b", row.name),
      row.inner && h("small", "by code"),
      h("span.arguments", row.arguments),
      h(`span.tag.${tag.split(" ")[0]}`, tag.replace("_", " ")),
    ),
    h("pre", row.arguments),
    status && h("pre", result || "(no result)"),
  );
}

function handover({ live }, act) {
  const attributes = { disabled: Boolean(live), onclick: act.handBack };
  return h(
    "div.approval",
    { key: "handover", role: "group", "aria-label": "Handover" },
    h("p", "This conversation is with a person. ", h("small", "The agent does not answer.")),
    h("div.actions", h("button", attributes, "Hand back to the agent")),
  );
}

function approval({ record: { approval: asked }, live, canDecide }, act) {
  const answer = (label, yes) => {
    const attributes = { disabled: Boolean(live) || !canDecide, onclick: () => act.decide(yes) };
    return h(yes ? "button.primary" : "button", attributes, label);
  };
  return h(
    "div.approval",
    { key: JSON.stringify(asked), role: "group", "aria-label": "Approval" },
    h("p", "Run ", h("code", asked.name), "? ", h("small", `The ${asked.approver} decides.`)),
    h("pre", asked.preview || asked.arguments),
    h("div.actions", answer("Deny", false), answer("Approve", true)),
  );
}
