/* Formats metrics in Prometheus's text format. docs/monitoring.md lists them. */
#ifndef SERVER_MONITORING_PROMETHEUS_H
#define SERVER_MONITORING_PROMETHEUS_H

#include <stdio.h>

#include "server/monitoring/metrics_snapshot.h"

#define METRICS_CONTENT_TYPE "text/plain; version=0.0.4; charset=utf-8"

void prometheus_write_metrics(FILE *out, const struct metrics_snapshot *snapshot);

#endif
