// Follows links between our pages without loading Streamlit afresh: it changes page when the history does.
if (!window.stepwatchFollowsLinks) {
  window.stepwatchFollowsLinks = true;
  const linkOf = (event) => {
    const isPlain = !(event.button || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
    return isPlain ? event.target.closest(".sw a:not([download])") : null;
  };
  const follow = (link) => {
    history.pushState({}, "", link.href);
    window.dispatchEvent(new PopStateEvent("popstate"));
    document.querySelector("[data-testid=stMain]")?.scrollTo(0, 0);
  };
  document.addEventListener("click", (event) => {
    const link = linkOf(event);
    if (!link) return;
    event.preventDefault();
    follow(link);
  });
  // A refresh may replace or move a link while the button is down, and the browser then sends it no click.
  let pressed = {};
  document.addEventListener("mousedown", (event) => {
    pressed = { link: linkOf(event), x: event.clientX, y: event.clientY };
  });
  document.addEventListener("mouseup", (event) => {
    const { link, x, y } = pressed;
    pressed = {};
    if (link && !link.contains(event.target) && Math.hypot(event.clientX - x, event.clientY - y) < 5) follow(link);
  });
}
