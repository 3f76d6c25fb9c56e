/* Submits a held batch job with libslurm, which runs no cli_filter. Usage: submit SCRIPT FIELD=VALUE...
 * The field `times` sends it so often. */
#include <slurm/slurm.h>
#include <slurm/slurm_errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern char **environ;

#define TEXT(field) if (!strcmp(name, #field)) job.field = value
#define NUMBER(field) if (!strcmp(name, #field)) job.field = strtoull(value, NULL, 10)

int main(int count, char **words)
{
	job_desc_msg_t job;
	submit_response_msg_t *response = NULL;
	int times = 1, status = 0;

	slurm_init(NULL);
	slurm_init_job_desc_msg(&job);
	job.script = words[1];
	job.user_id = getuid();
	job.group_id = getgid();
	job.work_dir = "/tmp";
	job.std_out = "/dev/null";
	job.priority = 0;
	job.environment = environ;
	while (environ[job.env_size])
		job.env_size++;
	for (int i = 2; i < count; i++) {
		char *name = strtok(words[i], "="), *value = strtok(NULL, "");
		TEXT(name); TEXT(partition); TEXT(account); TEXT(qos); TEXT(comment); TEXT(array_inx);
		TEXT(reservation);
		TEXT(tres_per_job); TEXT(tres_per_node); TEXT(tres_per_task);
		NUMBER(min_cpus); NUMBER(min_nodes); NUMBER(max_nodes); NUMBER(num_tasks); NUMBER(cpus_per_task);
		NUMBER(ntasks_per_node); NUMBER(pn_min_cpus); NUMBER(pn_min_memory); NUMBER(time_limit); NUMBER(shared);
		if (!strcmp(name, "times"))
			times = atoi(value);
		if (!strcmp(name, "mem_per_cpu"))
			job.pn_min_memory = strtoull(value, NULL, 10) | MEM_PER_CPU;
	}
	while (times--)
		status = slurm_submit_batch_job(&job, &response);
	if (status)
		slurm_perror("submit");
	return status != 0;
}
