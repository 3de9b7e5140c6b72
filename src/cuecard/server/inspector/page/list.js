// The dialog of stored sessions.

import { at, call } from "./api.js";
import { $, count, fill, h, note } from "./dom.js";

const WAITS = {
  person: "waits for a person",
  operator: "waits for your approval",
  user: "waits for the user's approval",
};
let asking = null;

/** Shows the first page of what the dialog's form asks for, or with `more` the next one too. */
export async function showSessions(current, open, more = { sessions: [] }) {
  asking?.abort();
  const { signal } = (asking = new AbortController());
  const query = { ...Object.fromEntries(new FormData($("find"))), after: more.after };
  const row = ({ id, user_id: user, title, turns, updated_at: updated, waits }) => {
    const when = new Date(updated * 1000).toLocaleString([], {
      dateStyle: "medium",
      timeStyle: "short",
    });
    const attributes = {
      "aria-current": id === current.id && user === current.user,
      onclick: () => open(id, user),
    };
    const facts = [h("code", id), h("bdi", user ?? "no user"), count(turns, "turn"), when];
    return h(
      "li",
      { key: JSON.stringify([id, user]) },
      h(
        "button",
        attributes,
        h("b", { dir: "auto" }, title || "(no message)"),
        waits && h("span.tag.waiting", WAITS[waits]),
        h(
          "small",
          facts.map((fact, index) => [index > 0 && " · ", fact]),
        ),
      ),
    );
  };
  try {
    const page = await call(at("inspector/sessions", query), null, signal);
    const sessions = [...more.sessions, ...page.sessions];
    const onclick = () => showSessions(current, open, { sessions, after: page.after });
    fill(
      $("list"),
      sessions.map(row),
      !sessions.length &&
        h("li.empty", page.after ? "None among the latest." : "There is no such session."),
      page.after && h("li", h("button.earlier", { onclick }, "Show older sessions")),
    );
  } catch (error) {
    if (!signal.aborted) fill($("list"), h("li", note({ tone: "error", text: error.message })));
  }
}
