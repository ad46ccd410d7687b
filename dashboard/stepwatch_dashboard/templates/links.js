// Follows links between our pages without loading Streamlit afresh: it changes page when the history does.
if (!window.stepwatchFollowsLinks) {
  window.stepwatchFollowsLinks = true;
  document.addEventListener("click", (event) => {
    const link = event.target.closest(".sw a:not([download])");
    if (!link || event.button || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    history.pushState({}, "", link.href);
    window.dispatchEvent(new PopStateEvent("popstate"));
    document.querySelector("[data-testid=stMain]")?.scrollTo(0, 0);
  });
}
