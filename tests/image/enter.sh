#!/bin/sh
# enter.sh ROOT UID:GID WORKDIR online|offline [SOURCE TARGET]... -- COMMAND...
# root.py runs this as the first process of new namespaces, which take the mounts with them when they end.
set -eu
[ $$ = 1 ] || { echo "enter.sh needs namespaces of its own" >&2; exit 1; }

root=$1
user=$2
workdir=$3
network=$4
shift 4

mount -t proc proc "$root/proc"
mount -t sysfs -o ro sysfs "$root/sys"
mount -t tmpfs shm "$root/dev/shm"
while [ "$1" != -- ]; do
    mkdir -p "$root$2"
    mount --bind -o ro "$1" "$root$2"
    shift 2
done
shift
if [ "$network" = offline ]; then
    ip link set lo up
fi

# Without exec, so that this shell reaps orphans as a container's init does.
chroot --userspec="$user" "$root" env --chdir="$workdir" "$@"
exit
