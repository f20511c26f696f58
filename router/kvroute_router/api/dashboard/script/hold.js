// A table that is in use holds still: under the pointer, a finger or the keyboard's focus, or behind its dialog.
// The rest of the page goes on changing, and is scrolled so that the table keeps its place on the screen.

// A hand that has just left a table, or a finger that has just scrolled it, is likely to come back.
const GRACE_MS = { mouse: 1500, touch: 5000 };

const lastUsedAt = new Map();
let pointer = "mouse";
// The cell whose button has opened the dialog, if one did.
let dialogOpener = null;

function notePointer(event) {
  pointer = event.pointerType === "mouse" ? "mouse" : "touch";
  const section = event.target.closest?.("tbody")?.closest("section");
  if (section) lastUsedAt.set(section, performance.now());
}

function isHeld(section) {
  // After a touch, :hover stays where the finger was.
  const isInUse = section.querySelector(`tbody :focus-visible${pointer === "mouse" ? ", tbody:hover" : ""}`);
  if (isInUse || section.contains(dialogOpener)) lastUsedAt.set(section, performance.now());
  return performance.now() - (lastUsedAt.get(section) ?? -Infinity) < GRACE_MS[pointer];
}

const letGo = (section) => lastUsedAt.delete(section);

function isOnScreen(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

// Runs `draw`, and then puts the held table back where it was on the screen.
function keepingPlace(draw) {
  const held = [...document.querySelectorAll("section")].filter((each) => isHeld(each) && isOnScreen(each));
  const anchor = held.find((each) => each.matches(":hover")) ?? held[0];
  const rows = anchor?.querySelector(".scroll");
  const before = rows?.getBoundingClientRect().top;
  const main = document.querySelector("main").style;
  main.marginTop = main.minHeight = "";
  draw();
  if (!rows) return;
  const moved = () => rows.getBoundingClientRect().top - before;
  // A page that is too short to scroll that far is made longer.
  main.minHeight = `${Math.max(0, scrollY + moved()) + innerHeight - $("top").offsetHeight}px`;
  scrollBy(0, moved());
  // Scrolling stops at the top, and goes by whole pixels.
  main.marginTop = `${-moved()}px`;
}

for (const type of ["pointerdown", "pointermove"]) document.addEventListener(type, notePointer);
