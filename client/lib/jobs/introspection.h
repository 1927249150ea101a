/* Queries the daemon's status, lists and trace, and its plans for a job. */
#ifndef CLIENT_LIB_JOBS_INTROSPECTION_H
#define CLIENT_LIB_JOBS_INTROSPECTION_H

#include "client/lib/jobs/job.h"

/* Fills the zeroed `plans` from `reply`. */
int decode_plans(const Convd__Reply *reply, struct convd_plans *plans);

#endif
