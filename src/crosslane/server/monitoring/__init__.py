"""The log, the metrics and the status page. All but the log's writing runs on the event loop."""
