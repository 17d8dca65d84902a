# The witness for containers, exec and srun, as an image has no Python. Run it in the ledger's
# folder as `sh task.sh NAME SECONDS CODE`. It counts aloud for that long, or until the file
# release-NAME exists, and exits with the code.
note() { echo "$1 $name $GIM_ATTEMPT_ID $(date +%s)" >> ledger; }
name=$1

# This process stays behind, in a session of its own, and is slow to stop. Only gim can end it.
setsid sh -c 'trap "sleep 2; exit" TERM; sleep 3600 & wait' "left-by-$GIM_ATTEMPT_ID" "$PWD" \
    < /dev/null > /dev/null 2>&1 &
note started
for second in $(seq "$2"); do
    [ -e "release-$name" ] && break
    echo "$second"
    sleep 1
done
note finished
exit "$3"
