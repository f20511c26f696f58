// Nothing may move under the pointer, a finger or the keyboard's focus, or behind a dialog.

// A hand that has just left a table, or a finger that has just scrolled it, is likely to come back.
const GRACE_MS = { mouse: 1500, touch: 5000 };

const lastUsedAt = new Map();
let pointer = "mouse";

function notePointer(event) {
  pointer = event.pointerType === "mouse" ? "mouse" : "touch";
  const section = event.target.closest?.("tbody")?.closest("section");
  if (section) lastUsedAt.set(section, performance.now());
}

function isHeld(section) {
  // After a touch, :hover stays where the finger was.
  const isInUse = section.querySelector(`tbody :focus-visible${pointer === "mouse" ? ", tbody:hover" : ""}`);
  if (isInUse || $("dialog").open) lastUsedAt.set(section, performance.now());
  return performance.now() - (lastUsedAt.get(section) ?? -Infinity) < GRACE_MS[pointer];
}

const letGo = (section) => lastUsedAt.delete(section);

// Down to the last held section, each keeps its height. What no longer fits in one scrolls within it.
function holdLayout() {
  const sections = [...document.querySelectorAll("section")];
  const last = sections.map(isHeld).lastIndexOf(true);
  const heights = sections.map((each, at) => (at <= last ? `${each.getBoundingClientRect().height}px` : ""));
  sections.forEach((section, at) => {
    section.style.height = heights[at];
    section.classList.toggle("held", at <= last);
  });
}

for (const type of ["pointerdown", "pointermove"]) document.addEventListener(type, notePointer);
