#!/bin/sh
# PID 1 of a test machine: a container that has the host's /usr, read-only, and little else.
# Arguments: the test's directory, which is at the same path on the host, and the Docker socket's group.
set -eu
shared=$1
docker_group=$2

# A private layer over /usr lets dpkg install for real.
mkdir /run/upper /run/work /run/system-units /run/user-units
mount -t overlay overlay -o lowerdir=/usr,upperdir=/run/upper,workdir=/run/work /usr
rm -rf /usr/sbin/policy-rc.d /usr/lib/systemd/*-generators
# Of the host's units only the journal may start. Any other could act on the kernel or on Docker.
cd /usr/lib/systemd
cp system/*.target system/systemd-journald.service system/systemd-journald.socket /run/system-units
cp user/*.target /run/user-units
rm -rf system user
mv /run/system-units system
mv /run/user-units user
cd /

# The control groups are this container's own, in either version.
mount -o remount,bind,rw /sys/fs/cgroup/systemd || mount -o remount,bind,rw /sys/fs/cgroup

mkdir -p /etc/systemd/system/sysinit.target.wants /var/lib/dpkg /var/log /var/tmp
ln -s /usr/lib/systemd/system/systemd-journald.service /etc/systemd/system/sysinit.target.wants/
ln -s /run /var/run
ln -s /usr/lib/os-release /etc/os-release
systemd-machine-id-setup
# The daemon resolves this link, so Docker is given paths that exist on the host.
mkdir "$shared/state"
ln -s "$shared/state" /var/lib/berth

cat >/var/lib/dpkg/status <<END
Package: systemd
Status: install ok installed
Version: 252
Architecture: all
Maintainer: none
Description: the host's
END
cat >/etc/passwd <<END
root:x:0:0::/root:/bin/sh
alice:x:4101:4101::$shared/alice:/bin/sh
bob:x:4102:4102::$shared/bob:/bin/sh
END
cat >/etc/group <<END
root:x:0:
alice:x:4101:
bob:x:4102:
docker:x:$docker_group:
END
install -d -m 700 -o alice -g alice "$shared/alice"
install -d -m 700 -o bob -g bob "$shared/bob"

# As in the other tests, which count containers.
printf '[Manager]\nDefaultEnvironment=BERTH_WARM=0\n' >/etc/systemd/system.conf
cat >/etc/systemd/system/docker.service <<END
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/true
END
# What logind would start for Bob.
cat >/etc/systemd/system/bob.service <<END
[Service]
Type=notify
User=bob
SupplementaryGroups=docker
Delegate=yes
KillSignal=SIGKILL
RuntimeDirectory=user/4102
Environment=XDG_RUNTIME_DIR=/run/user/4102
ExecStart=/usr/lib/systemd/systemd --user
END

exec /usr/lib/systemd/systemd --unit=multi-user.target
