# The scenarios that tools/slurm/compare.py runs on Slurm and on gim, each in an empty folder.
# What is compared is each file left in that folder. A file named *.vars is compared by variable.
# A scenario named shared_* runs beside others, and one named alone_* has both nodes to itself.

# see NAME COMMAND...: record the command's output and exit code.
see() { local name=$1; shift; { "$@"; echo "exit $?"; } >>"$name.seen"; }

# refused NAME COMMAND...: record only whether it failed, and whether it said why.
refused() {
  local name=$1 said; shift
  said=$("$@" 2>&1 >/dev/null)
  echo "failed: $(($? != 0)), explained: $((${#said} > 0))" >>"$name.seen"
}

# Note a job's id, so that the comparison can replace it with a letter.
note() { echo "$1" >>"$IDS"; }

# submit ARGUMENTS...: run sbatch, and set $id.
submit() { id=$(sbatch --parsable "$@") || exit 1; note "$id"; }

# script FILE: write a bash script from standard input.
script() { { echo '#!/bin/bash'; cat; } >"$1"; }

await() { until "$@"; do sleep 0.5; done; }
has_ended() { [[ -z $(squeue -h -j "$1" -o %i) ]]; }
is_in() { [[ $(squeue -h -t all -j "$2" -o %T) == "$1" ]]; }
fields() { scontrol show job "$1" | tr ' ' '\n' | grep -E "^($2)="; }

# ended NAME [ID]: wait for the job to end, and record how it did.
ended() { await has_ended "${2:-$id}"; fields "${2:-$id}" 'JobState|ExitCode' >"$1.vars"; }

# members NAME: wait for the array to end, and record each member's state.
members() { await has_ended "$id"; squeue -h -r -t all -j "$id" -o '%i %T' | sort >"$1.seen"; }

VARIABLES='env | grep -E "^(SLURM|CUDA_VISIBLE)"'
UNTIL_GO='until [ -e go ]; do sleep 0.2; done'

shared_plain_script() {
  script job.sh <<<'echo out; echo err >&2; pwd; source ./settings; echo $GREETING'
  echo GREETING=hello >settings
  see reply sbatch job.sh
  id=$(grep -oE '[0-9]{2,}' reply.seen); note "$id"
  ended job
  see name squeue -h -t all -j "$id" -o %j
}

shared_failing_script() {
  submit --wrap 'echo before; exit 7'; ended code
  submit --wrap 'kill -KILL $$'; ended killed
}

shared_own_interpreter() {
  printf '#!/usr/bin/awk -f\n#SBATCH -o awk.out\nBEGIN { print "from awk" }\n' >job.awk
  submit job.awk; ended job
}

shared_arguments() {
  script job.sh <<<'printf "[%s]\n" "$@"'
  submit -t 9 job.sh 'two words' '' --time=5 '$HOME' '*'; ended job
  see limit fields "$id" TimeLimit
}

shared_standard_input() {
  submit <<<$'#!/bin/sh\n#SBATCH -o piped.out\necho ran; cat'; ended job
  see name squeue -h -t all -j "$id" -o %j
}

shared_wrap() {
  submit --wrap 'echo "$SLURM_JOB_NAME" | tr a-z A-Z && echo second'; ended job
}

shared_script_is_copied() {
  script job.sh <<<'echo original'
  submit --hold job.sh
  script job.sh <<<'echo edited'
  scontrol release "$id"; ended job
}

shared_bad_submits() {
  echo 'echo no interpreter' >bare.sh
  : >empty.sh
  printf '#!/bin/sh\r\necho dos\r\n' >dos.sh
  for file in bare.sh empty.sh dos.sh absent.sh; do refused "$file" sbatch "$file"; done
  for option in --time=soon --mem=lots --partition=absent --gres=gpu:5 --array=3-1 --no-such \
    --cpus-per-task=17 --nodelist=absent; do
    refused "${option#--}" sbatch "$option" --wrap true
  done
  refused test-only sbatch --test-only -J test-only --wrap 'touch ran'
  see queued squeue -h -t all -n test-only
}

shared_precedence() {
  script job.sh <<'END'
#SBATCH --job-name=first
#SBATCH --job-name=directive --time=10 # The last of a repeated option wins.
##SBATCH --time=20

#SBATCH -c 2
echo $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK
#SBATCH --job-name=too-late
END
  submit job.sh; ended directive; see limits fields "$id" TimeLimit
  export SBATCH_JOB_NAME=variable SBATCH_TIMELIMIT=10:30
  submit job.sh; ended variable; see limits fields "$id" TimeLimit
  submit -J flag -t 1-2 -c3 job.sh; ended flag; see limits fields "$id" TimeLimit
}

# %N is left out: Slurm gives the host's name, which its two nodes share.
shared_output_patterns() {
  submit -J name -o '%x-%u-%n-%t-%%-%j.out' --wrap 'echo out; echo err >&2'; ended joined
  submit -o '%j.out' -e '%j.err' --wrap 'echo out; echo err >&2'; ended separate
  submit -e only.err --wrap 'echo out; echo err >&2'; ended error-only
  submit -o '%6j.padded' --wrap true; ended padded
  mv "000$id.padded" padded
}

shared_open_mode() {
  echo old | tee truncated.out >appended.out
  submit -o truncated.out --wrap 'echo new'; ended truncated
  submit -o appended.out --open-mode=append --wrap 'echo new'; ended appended
  submit -o absent/job.out --wrap 'touch ran'; await has_ended "$id"
  see no-folder fields "$id" JobState
}

shared_plain_variables() {
  submit -w n1 --wrap "$VARIABLES >job.vars"; ended state
}

shared_array() {
  submit --array=1-5:2,8 --wrap 'env | grep ^SLURM_ARRAY >$SLURM_ARRAY_TASK_ID.vars
    echo $SLURM_JOB_ID >>$IDS.members; [ $SLURM_ARRAY_TASK_ID != 3 ]'
  members states
  see distinct-ids grep -cE '^[0-9]+$' <(sort -u "$IDS.members")
  submit --array=0,2 -o '%A-%3a.out' --wrap 'echo $SLURM_ARRAY_TASK_STEP'; members patterns
}

shared_array_limit() {
  submit --array=0-4%2 -o /dev/null --wrap "touch started-\$SLURM_ARRAY_TASK_ID; $UNTIL_GO"
  await test -e started-0 -a -e started-1
  squeue -h -j "$id" -o '%i %t' | sort >limited.seen
  see cancel-one scancel "${id}_3"
  touch go; members states
}

shared_dependencies() {
  submit --hold --wrap 'echo good >>order'; good=$id
  submit --hold --wrap 'exit 1'; bad=$id
  submit -d "afterok:$good" --wrap 'echo afterok >>order'; ok=$id
  submit -d "afterany:$good:$bad" --wrap 'echo afterany'; any=$id
  submit -d "afternotok:$bad" --wrap 'echo afternotok'; notok=$id
  await eval '[[ $(squeue -h -j $ok -o %r) != None ]]'
  see waiting squeue -h -j "$ok" -o '%T %r'
  scontrol release "$good"; ended afterok "$ok"
  see one-of-two squeue -h -j "$any" -o %T
  scontrol release "$bad"; ended afterany "$any"; ended afternotok "$notok"
}

shared_dependency_never_met() {
  submit --hold --wrap true; good=$id
  submit --hold --wrap false; bad=$id
  submit -d "afterok:$bad" --kill-on-invalid-dep=yes --wrap 'touch ran'; ok=$id
  submit -d "afternotok:$good" --kill-on-invalid-dep=yes --wrap 'touch ran'; notok=$id
  submit -d "afterok:$bad" --wrap 'touch ran'
  scontrol release "$good,$bad"
  ended afterok "$ok"; ended afternotok "$notok"
  see left-waiting squeue -h -t all -j "$id" -o %T
  scancel "$id"
}

shared_singleton() {
  submit -J single -d singleton --wrap "touch started; $UNTIL_GO; echo first >>order"
  submit -J single -d singleton --wrap 'echo second >>order'; second=$id
  submit -J other -d singleton --wrap 'echo other >>order'; ended other
  await test -e started
  see waiting squeue -h -j "$second" -o '%T %r'
  touch go; ended second "$second"
}

shared_export() {
  export ONE=1 TWO='2 2'
  script job.sh <<<'echo "${ONE-unset} ${TWO-unset} ${THREE-unset} ${SLURM_JOB_NAME-unset}"'
  for value in ALL NONE ONE ALL,THREE=3 TWO,THREE=3; do
    submit --export="$value" -o "$value.out" job.sh; await has_ended "$id"
  done
}

shared_chdir() {
  mkdir inner
  submit --chdir=inner -o job.out --wrap 'pwd; echo $SLURM_SUBMIT_DIR'; ended job
  see folders fields "$id" 'WorkDir|StdOut'
}

shared_hold_and_release() {
  submit --hold --wrap 'echo ran'
  see held squeue -h -j "$id" -o '%T %r'
  see release scontrol release "$id"; ended job
  submit --begin=now+1hour --time=5 --wrap 'echo ran'
  await eval '[[ $(squeue -h -j $id -o %r) != None ]]'
  see deferred squeue -h -j "$id" -o '%T %r %l'
  see update scontrol update "JobId=$id" TimeLimit=3
  see hold scontrol hold "$id"
  see updated squeue -h -j "$id" -o '%T %l'
  scancel "$id"; ended cancelled
}

shared_requeue() {
  script job.sh <<'END'
echo "restarts: ${SLURM_RESTART_COUNT-unset}" | tee -a "$SLURM_JOB_ID.attempts"
[[ $SLURM_RESTART_COUNT ]] || { scontrol requeue "$SLURM_JOB_ID"; sleep 60; }
END
  submit --requeue job.sh; first=$id
  submit --requeue --open-mode=append job.sh
  ended appended; ended truncated "$first"
  see restarts fields "$id" Restarts
}

shared_cancel() {
  submit --wrap 'touch started; exec sleep 60'; await test -e started
  see cancel scancel "$id"; ended running
  submit --hold -J by-name --wrap true
  see by-name scancel --name=by-name; ended pending
}

# The script, a task and the task's child each note the signals that they get.
signal_script() {
  script child.sh <<<"trap 'echo child >>got' USR1; touch started; $UNTIL_GO"
  script task.sh <<<"trap 'echo task >>got' USR1; bash child.sh 2>/dev/null; true"
  script job.sh <<<"trap 'echo script >>got' USR1; srun bash task.sh & until wait; do :; done"
}
signalled() { await test -e got; sleep 2; touch go; ended job; sort -o got got; }

shared_signal_to_tasks() {
  signal_script; submit job.sh; await test -e started
  see send scancel --signal=USR1 "$id"; signalled
}

shared_signal_to_script() {
  signal_script; submit job.sh; await test -e started
  see send scancel --batch --signal=USR1 "$id"; signalled
}

# Slurm may send the warning a minute early, and looks only twice a minute.
shared_warning_to_tasks() { signal_script; submit -t 3 --signal=USR1@150 job.sh; signalled; }
shared_warning_to_script() { signal_script; submit -t 3 --signal=B:USR1@150 job.sh; signalled; }

shared_time_limit() {
  submit -t 1 --wrap 'echo began; exec sleep 600'; sleep 55; ended job
}

shared_wait() {
  see success sbatch --wait --quiet -o good.out --wrap 'sleep 1; echo done'
  see written cat good.out
  see failure sbatch --wait --quiet -o /dev/null --wrap 'exit 5'
  see array sbatch --wait --quiet -o /dev/null -a 0-2 --wrap 'exit $((SLURM_ARRAY_TASK_ID % 2 * 4))'
}

# Slurm lists a job's nodes by name and gim lists its lead first, so they are told by their place.
shared_srun_ranks() {
  script job.sh <<'END'
hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
placed() { sed "s/${hosts[0]}/first/; s/${hosts[1]}/second/"; }
echo "${#hosts[@]} nodes, and the script is on the $SLURMD_NODENAME" | placed
ranks() { srun "$@" sh -c 'echo $SLURM_PROCID/$SLURM_NTASKS $SLURM_LOCALID $SLURM_NODEID \
  $SLURMD_NODENAME step $SLURM_STEP_ID' | placed | sort; }
ranks >all
ranks -n 3 >three
ranks --ntasks-per-node=1 -n 2 >one-each
ranks -N 1 -n 1 -w "${hosts[1]}" >second-node
END
  submit -N 2 --ntasks-per-node=2 job.sh; ended job
}

shared_srun_output() {
  script job.sh <<'END'
srun --label sh -c 'echo out; echo err >&2' 2>labelled.err | sort >labelled.out
sort -o labelled.err labelled.err
srun -o 'task-%j-%s-%t-%n.out' -e 'task-%t.err' sh -c 'echo out $SLURM_PROCID; echo err >&2'
srun -o together.out echo same
echo typed | srun cat >input
mkdir inner; cd inner; LATER=set srun -n 1 -N 1 sh -c 'pwd; echo $LATER'
END
  submit -N 2 -n 2 job.sh; ended job
}

shared_srun_exit_codes() {
  script job.sh <<'END'
srun sh -c 'exit $((SLURM_PROCID * 3))'; echo "highest $?"
srun sh -c 'kill -TERM $$'; echo "signal $?"
srun no-such-program 2>/dev/null; echo "absent $?"
srun -N 3 -n 3 true; echo "too many nodes $?"
SECONDS=0
srun --kill-on-bad-exit sh -c '[ $SLURM_PROCID = 0 ] && exit 4; exec sleep 100'
echo "killed the rest $(($? != 0 && SECONDS < 90))"
srun sh -c 'exit 6'
END
  submit -N 2 -n 2 job.sh; ended job
}

shared_srun_outside_a_job() {
  see one srun sh -c 'echo $SLURM_NTASKS $SLURM_JOB_NAME; exit 3'
  srun -N 2 -n 4 --ntasks-per-node=2 -l printenv SLURM_NODEID | sort >four
  see input srun tr a-z A-Z <<<typed
}

shared_hostnames() {
  see ranges scontrol show hostnames 'a[08-11,3],b,c[1-2]'
  refused unknown-job scontrol show job 999999
}

alone_gpu_variables() {
  script job.sh <<END
$VARIABLES >job.vars
srun sh -c '[ \$SLURM_PROCID != 3 ] || $VARIABLES >last-task.vars'
END
  submit -N 2 --ntasks-per-node=2 -c 2 --gres=gpu:2 --mem=3G -p main -A lab job.sh; ended state
}

alone_gpus_are_a_total() {
  submit -N 2 --gpus=8 --wrap 'echo $SLURM_GPUS; srun printenv CUDA_VISIBLE_DEVICES'; ended total
  script job.sh <<<'srun -l printenv CUDA_VISIBLE_DEVICES | sort'
  submit -N 1 -n 2 --gpus-per-task=2 job.sh; ended per-task
}

alone_exclusive() {
  submit --exclusive -w n1 --wrap "echo \$SLURM_CPUS_ON_NODE; touch started; $UNTIL_GO"
  await test -e started
  submit -x n2 --wrap 'echo $SLURMD_NODENAME'; blocked=$id
  submit --wrap 'echo $SLURMD_NODENAME'; ended elsewhere
  see blocked squeue -h -j "$blocked" -o %T
  touch go; ended afterwards "$blocked"
}

alone_tables() {
  see idle sinfo
  submit -J a-rather-long-name -w n1 -c 2 --mem=1G --gres=gpu:1 -t 90 --comment=note -A lab \
    --wrap "touch started; $UNTIL_GO"
  running=$id; await test -e started
  submit --hold --array=0-9%2 -J sweep -t 2-0 --mem=1G --wrap true
  see squeue squeue --sort=i
  see squeue-long eval 'squeue -l --sort=i | tail -n +2'
  see squeue-format squeue --sort=i -o '%i|%j|%T|%t|%P|%u|%D|%C|%l|%N|%R|%m|%Z|%K|%F'
  see squeue-more squeue -j "$running" -o '%A|%a|%k|%b|%B|%r'
  see squeue-widths squeue -j "$running" -o '%.8i %5j %.5j %10T|'
  see squeue-by-name squeue -j "$running" -O JobID,Name:10,State,NumNodes
  see squeue-filters squeue -h --me -t PD -p main -n sweep -o %i
  see sinfo sinfo
  see sinfo-nodes sinfo -N
  see sinfo-summary sinfo -s
  see sinfo-partitions sinfo -o %P
  see sinfo-format sinfo -N -o '%N|%R|%a|%l|%c|%m|%t|%T|%C'
  scontrol show job "$running" | tr ' ' '\n' | grep = >show-job.vars
  scancel "$id" "$running"; await has_ended "$id,$running"
}
