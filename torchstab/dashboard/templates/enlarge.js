// A click on a picture, or Enter, opens it large. Another click, or Escape, closes it.
const dialog = document.querySelector("dialog");

function enlarge({ target }) {
  if (target.tagName !== "IMG") return;
  const { src, alt, className } = target;
  Object.assign(dialog.firstChild, { src, alt, className });
  dialog.showModal();
}

document.querySelector("main").onclick = enlarge;
document.querySelector("main").onkeyup = (event) => event.key === "Enter" && enlarge(event);
dialog.onclick = () => dialog.close();
