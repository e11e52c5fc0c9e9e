"""One update, from the losses of all ranks to the step that one process would take."""
