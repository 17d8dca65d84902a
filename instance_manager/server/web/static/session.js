// Signing in and out. Neither changes the address, so a shared link still leads to its view.

import { byId, setText } from "./dom.js";
import { sentence } from "./formatting.js";

const [TOKEN, REFUSAL] = ["gim-token", "gim-refusal"];

export const token = () => sessionStorage.getItem(TOKEN);

// Loading the page anew leaves nothing of the fleet behind.
export function signOut(refusal) {
  if (!token()) return; // Several calls may be refused at once.
  sessionStorage.removeItem(TOKEN);
  sessionStorage.setItem(REFUSAL, refusal && sentence(refusal));
  location.reload();
}

// A password field drops a pasted file's line breaks, so the token is picked out beforehand.
function paste(event) {
  const found = event.clipboardData.getData("text").match(/\btoken["']?:\s*["']?([\w.-]+)/);
  if (!found) return;
  event.preventDefault();
  event.target.value = found[1];
}

// Resolves once there is a token, for which it asks if need be.
export function signIn() {
  const [form, field] = [byId("sign-in"), byId("token")];
  setText(byId("refusal"), sessionStorage.getItem(REFUSAL) ?? "");
  sessionStorage.removeItem(REFUSAL);
  return new Promise((resolve) => {
    if (token()) return resolve();
    form.hidden = false;
    field.focus();
    field.addEventListener("paste", paste);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      const typed = field.value.trim();
      field.value = "";
      if (!/^[!-~]{1,512}$/.test(typed)) {
        return setText(byId("refusal"), "That is neither a token nor a credentials file.");
      }
      sessionStorage.setItem(TOKEN, typed);
      form.hidden = true;
      resolve();
    });
  });
}
