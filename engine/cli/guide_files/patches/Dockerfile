# A task's image, laid out as FeatureBench's are. A virtual environment stands in for conda's.
FROM python:3.12

RUN python3 -m venv --without-pip /opt/miniconda3/envs/testbed \
 && python3 -m pip --python /opt/miniconda3/envs/testbed install pytest pytest-timeout \
 && mkdir -p /opt/miniconda3/etc/profile.d \
 && echo 'conda() { source "/opt/miniconda3/envs/$2/bin/activate"; }' \
    >/opt/miniconda3/etc/profile.d/conda.sh

# The whole project, with the feature that the task takes out.
COPY project.diff /
RUN mkdir -p /root/my_repo /testbed && cd /root/my_repo && git apply /project.diff \
 && rm /project.diff && cp -r . /testbed && touch /root/.bashrc
