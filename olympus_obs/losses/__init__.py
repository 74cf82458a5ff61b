"""One way to weigh a batch's loss, and to line predictions up with targets as the loss did."""
