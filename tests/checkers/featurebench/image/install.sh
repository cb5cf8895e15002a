set -euo pipefail
export PIP_NO_INDEX=1 PIP_FIND_LINKS=/opt/build/wheels PIP_DISABLE_PIP_VERSION_CHECK=1
testbed=/opt/miniconda3/envs/testbed

cp -r /opt/build/project /root/my_repo
git -C /root/my_repo init -q
git -C /root/my_repo add -A
git -C /root/my_repo -c user.name=ledger -c user.email=ledger@example.com commit -qm "Add the ledger"
cp -r /root/my_repo /testbed

python3 -m venv --without-pip "$testbed"
python3 -m pip --python "$testbed/bin/python" install -q /usr/share/python-wheels/pip-*.whl \
  pytest pytest-timeout flit_core
"$testbed/bin/pip" install -q --no-build-isolation -e /testbed

mkdir -p /opt/miniconda3/etc/profile.d
echo 'conda() { source "/opt/miniconda3/envs/$2/bin/activate"; }' \
  >/opt/miniconda3/etc/profile.d/conda.sh
touch /root/.bashrc
