// The dialog that asks before an action, and shows the server's refusal of it.
// It hangs from <body>, so nothing that a poll redraws can close it or clear its fields.

import { element, setText, userText } from "../dom.js";
import { sentence } from "../formatting.js";
import { button, control } from "./widgets.js";

function open(title, ...content) {
  const heading = control("h2", { id: "ask-title" }, ...title);
  const form = element("form", "", heading, ...content);
  const dialog = element("dialog", "card ask", form);
  dialog.role = "alertdialog";
  dialog.setAttribute("aria-labelledby", heading.id);
  dialog.setAttribute("aria-describedby", "ask-text");
  dialog.addEventListener("close", () => dialog.remove());
  addEventListener("hashchange", () => dialog.close(), { once: true });
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

const closer = (label) => button(label, "", ({ target }) => target.closest("dialog").close());

export function showRefusal(title, error) {
  const text = control(
    "p",
    { id: "ask-text", className: "bad" },
    userText(sentence(error.message)),
  );
  open(title, text, element("div", "buttons", closer("Close")));
}

// `describe()` gives what is about to happen as `{ text, verb, stopsWork }`, and is called again
// whenever a field changes. The dialog stays open until `act()` has succeeded.
export function ask({ title, describe, fields = [], act }) {
  const text = control("div", { id: "ask-text", ariaLive: "polite" });
  const refusal = control("p", { className: "bad", role: "alert" });
  const [back, go] = [closer("Go back"), element("button")];
  const update = () => {
    const plan = describe();
    text.replaceChildren(...plan.text);
    setText(go, plan.verb);
    go.className = plan.stopsWork ? "danger" : "primary";
  };
  update();
  // Without a field, the focus falls on "Go back", so a second Enter stops nothing.
  const dialog = open(title, text, ...fields, refusal, element("div", "buttons", back, go));
  dialog.addEventListener("input", update);
  dialog.addEventListener("submit", async (event) => {
    event.preventDefault();
    // `disabled` would drop the focus.
    if (go.ariaDisabled) return;
    go.ariaDisabled = "true";
    refusal.replaceChildren();
    try {
      await act();
      dialog.close();
    } catch (error) {
      if (dialog.open) refusal.append(userText(sentence(error.message)));
      else showRefusal(title, error);
    }
    go.ariaDisabled = null;
  });
}
