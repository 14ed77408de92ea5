# One task a node. Each starts that node's learner ranks and samplers; they meet through the run's folder.
POLYGRPO_NODES=$(for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
  scontrol show node "$node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p'
done)
export POLYGRPO_NODES
# An array's last task has the id of the whole array, so a signal or a requeue by that id would reach its siblings.
job_id=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job_id=${job_id:-$SLURM_JOB_ID}
export POLYGRPO_JOB=$job_id
tasks=(srun --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1)

export POLYGRPO_PROGRESS=$run/.progress # made when a checkpoint or an answer has been saved
rm -f "$POLYGRPO_PROGRESS"
out_of_time=
trap 'out_of_time=1' USR1 # the time limit is near
trap 'out_of_time=${out_of_time:-}' TERM # on preemption the tasks get it too, and save

run_step() {
  "${tasks[@]}" "$@" &
  local step=$!
  while kill -0 "$step" 2>/dev/null && [[ ! $out_of_time ]]; do wait "$step"; done
  if [[ $out_of_time ]]; then
    scancel --signal=TERM "$job_id"
    timeout "$save_seconds" tail --pid="$step" -f /dev/null
  fi
  status=75 # stopped by a signal, and ready to resume
  kill -0 "$step" 2>/dev/null || { wait "$step"; status=$?; }
}

run_step "${polygrpo[@]}" "${command[@]}" "${settings[@]}"
if ((status == 0 && ${#afterwards[@]})); then
  status=75
  [[ $out_of_time ]] || run_step --nodes=1 --ntasks=1 "${polygrpo[@]}" "${afterwards[@]}" "$run"
fi
((status)) || exit 0
job=$(scontrol show job "$job_id")
if [[ $out_of_time && ! -e $POLYGRPO_PROGRESS ]]; then
  echo "polygrpo: the time limit came before any new checkpoint or answer, so the job is not requeued. Raise it." >&2
elif [[ $job == *JobState=RUNNING* && ($out_of_time || $status == 75 || $job == *PreemptTime=2*) ]]; then
  echo "polygrpo: requeueing; the run resumes from its newest checkpoint." >&2
  scontrol requeue "$job_id" && sleep 60
else
  echo "polygrpo: the job ended with status $status. The cause is above; ranks and samplers log to $run/logs." >&2
fi
exit "$status"
