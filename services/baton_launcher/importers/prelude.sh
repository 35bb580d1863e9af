# shellcheck shell=bash
# bash reads this before a launch script that `baton import-config --run` is given.

# A redirection cannot replace a file, such as the log of an earlier run.
set -o noclobber

# A script that never stops growing fails at 1 GB of memory, or at 64 MB of output.
builtin ulimit -d 1048576 -f 65536

# PATH is reset before each command, so that activating an environment brings no real program into reach.
set -o functrace
trap 'PATH=$BATON_IMPORT_FOLDER/tools' DEBUG

command_not_found_handle() {
    BATON_IMPORT_PROGRAM=$1 "$BATON_IMPORT_FOLDER/stand_in.sh" "${@:2}"
}

# These are aliases, since what a file declares would be local to a function.
shopt -s expand_aliases
alias source='builtin source "$BATON_IMPORT_FOLDER/source.sh" "$#" "$@"'
alias .=source

kill() { :; }
ulimit() { :; }
