// Ties the page together: which session is open, what each control does, and the polling.

import { drawAgent } from "./agent.js";
import { call, setToken } from "./api.js";
import { drawChat } from "./chat.js";
import { $, count, fill, h, readValue, written } from "./dom.js";
import { showSessions } from "./list.js";
import { drawPrompt } from "./prompt.js";
import { Session } from "./session.js";
import { beginTrial } from "./trial.js";

const POLL = 1000; // milliseconds between looks at the agent and the open session
const sessions = new Map(); // each keeps its own draft, pending state and turn under way
let agent = null;
let session = null;
let frame = null;

function draw() {
  cancelAnimationFrame(frame);
  frame = null;
  if (!session) return;
  drawChat(session, agent, act);
  drawPrompt(session, act);
  drawAgent(session, agent, act);
  fill($("which"), session.id, session.user && [" · ", h("bdi", session.user)]);
  $("save").disabled = !agent.file || !session.turns.length || Boolean(session.live);
}

const drawSoon = () => (frame ??= requestAnimationFrame(draw));

/** What a control does, with a failure shown in the chat of the session that it was for. */
const action =
  (work) =>
  async (...given) => {
    const mine = session;
    try {
      const done = work(...given);
      draw();
      await done;
    } catch (error) {
      mine?.notes.push({ tone: "error", text: error.message });
    }
    draw();
  };

function on(target, name, work) {
  if (name === "submit") target.addEventListener(name, (event) => event.preventDefault());
  target.addEventListener(name, action(work));
}

const toEnd = () => ($("log").scrollTop = $("log").scrollHeight);

function inPromptPane(work) {
  return action((...given) => {
    showPane("prompt");
    return work(...given);
  });
}

const act = {
  show: inPromptPane((shown) => session.show(shown)),
  showCallOf: inPromptPane((name, turn) => session.showCallOf(name, turn)),
  beginTrial: action((made) => beginTrial(session, made)),
  showEarlierCalls: action(() => session.readEarlierCalls()),
  showEarlier: action(async () => {
    await session.readEarlierTurns();
    const below = $("log").scrollHeight - $("log").scrollTop;
    draw();
    $("log").scrollTop = $("log").scrollHeight - below;
  }),
  decide: action((yes) => {
    $("message").focus();
    return session.decide(yes);
  }),
  handBack: action(() => {
    $("message").focus();
    return session.handBack();
  }),
  editKey(key, value) {
    $("set").key.value = key;
    $("set").value.value = written(value);
    $("set").value.select();
  },
  unsetKey: action((key) => {
    session.pending.delete(key);
    return session.readPreview();
  }),
};

const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

const open = action(async (id, user) => {
  const address = new URLSearchParams(user ? { session: id, user } : { session: id });
  history.replaceState(null, "", `#${address}`);
  if (!sessions.has(`${address}`))
    sessions.set(`${address}`, new Session(id, user || null, drawSoon));
  const mine = (session = sessions.get(`${address}`));
  draw();
  toEnd();
  await (mine.record ? Promise.all([mine.refresh(), mine.readPreview()]) : mine.refresh()).catch(
    (error) => {
      mine.notes = [{ tone: "error", text: error.message }];
    },
  );
});

function begin(id, user) {
  $("sessions").close();
  showPane("chat");
  $("message").focus();
  return open(id, user);
}

/** Opens the session that the address names. A link with only a token leaves the open one. */
function openAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  if (given.has("session")) return open(given.get("session") || newId(), given.get("user"));
  return open(session?.id ?? newId(), given.get("user") ?? session?.user);
}

/** Moves the token out of the address, so that a copied link does not carry it. */
function takeToken() {
  const given = new URLSearchParams(location.hash.slice(1));
  if (!given.has("token")) return;
  setToken(given.get("token"));
  given.delete("token");
  history.replaceState(null, "", `#${given}`);
}

function showPane(name) {
  document.body.dataset.pane = name;
  for (const button of $("panes").children) button.ariaPressed = button.value === name;
}

function showStatus(kind, text) {
  $("status").className = kind;
  fill($("status"), text);
}

function drawFindings({ problems, warnings }) {
  const finding = (p) => h("p", h("code", `${p.file}:${p.line}:${p.column}`), p.message);
  const broken = "This edit cannot be used. The last good version keeps running.";
  fill($("problems"), problems.length && [h("b", broken), problems.map(finding)]);
  const summary = h("summary", `${count(warnings.length, "warning")} in the agent's files`);
  fill(
    $("warnings"),
    warnings.length &&
      h("details", { open: agent.version > 1 ? "" : null }, summary, warnings.map(finding)),
  );
}

async function poll() {
  let before;
  try {
    const latest = await call("agent");
    [before, agent] = [agent, latest]; // only now: another look may have ended meanwhile
  } catch (error) {
    if (error.status !== 401) return showStatus("down", error.message);
    return $("login").open || $("login").showModal();
  }
  $("login").close();
  const edition = agent.version > 1 ? ` · version ${agent.version}` : "";
  showStatus(agent.problems.length ? "down" : "up", (agent.file ?? "running") + edition);
  fill($("name"), agent.name);
  document.title = `${agent.name} · Cuecard`;
  drawFindings(agent);
  if (!session) return openAddress();
  if (agent.version !== before.version) {
    session.edited = agent.version > before.version; // or else the server was started again
    if (!agent.topics.some(({ name }) => name === session.shown.topic)) delete session.shown.topic;
    // Whoever edits and sends at once wants to see that turn, and not a preview.
    const latest = session.started.at(-1) ?? session.calls.at(-1);
    const isInUse = session.live || latest?.version === agent.prompt_version;
    await (isInUse ? session.readPreview() : session.showEffects()).catch(() => {});
  }
  await session.refresh().catch(() => {}); // the status line says when the server is gone
  drawSoon();
}

on($("message"), "input", ({ target }) => session?.setDraft(target.value));

on($("composer"), "submit", () => {
  const sent = session?.send();
  $("message").focus();
  toEnd();
  return sent;
});

$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});

on($("stop"), "click", () => session.stop());

document.addEventListener("keydown", ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing) session?.stop();
});

on($("calls"), "keydown", (event) => {
  const chips = [...$("calls").querySelectorAll("[aria-pressed]")];
  const at = chips.indexOf(event.target);
  const chip =
    chips[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: chips.length - 1 }[event.key]];
  if (!chip) return;
  event.preventDefault();
  chip.focus();
  chip.click();
});

on($("set"), "submit", ({ target }) => {
  const { key, value } = Object.fromEntries(new FormData(target));
  session.pending.set(key.trim(), { value: readValue(value) });
  target.reset();
  return session.showEffects();
});

on($("filter"), "input", draw);
on($("new"), "click", () => begin(newId()));
on($("as-user"), "submit", ({ target }) => begin(newId(), target.user.value.trim()));
on($("find"), "input", () => showSessions(session, begin));
on($("find"), "submit", () => showSessions(session, begin));

on($("browse"), "click", () => {
  fill($("list"));
  $("sessions").showModal();
  return showSessions(session, begin);
});

on($("save"), "click", async () => {
  const mine = session;
  mine.notes = [await mine.save()];
});

on($("login"), "submit", async ({ target }) => {
  setToken(target.token.value);
  target.reset();
  await poll();
  if ($("login").open) $("login-title").textContent = "That token was not accepted";
});

on($("panes"), "click", ({ target }) => target.value && showPane(target.value));

on(window, "hashchange", async () => {
  takeToken();
  await poll();
  if (agent) await openAddress();
});

takeToken();
for (;;) {
  await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL));
}
