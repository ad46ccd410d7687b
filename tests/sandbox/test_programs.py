"""Which commands of other programs may run in a sandbox."""

import shlex

import pytest

from stepwatch.sandbox.programs import only_reads

READING = """
aws s3 cp s3://lab/data.tar data.tar
aws s3 cp s3://lab/data.tar -
aws s3 sync --quiet s3://lab/data data --endpoint-url https://store.example --exclude '*.tmp'
aws s3 ls s3://lab/
aws sts get-caller-identity
gsutil -m rsync -r gs://lab/data /scratch/data
gcloud storage cp gs://lab/a gs://lab/b .
azcopy copy https://lab.example/data data --recursive
az storage blob download-batch -s data -d data
rclone copy drive:data data
scp -i key user@login.example:data.tar .
rsync -a /datasets/mnist /scratch/
hdfs dfs -get /data data
hf download gpt2
kaggle competitions download -c titanic
scontrol show hostnames
git rev-parse HEAD
"""
WRITING = """
aws s3 cp best.pt s3://lab/best.pt
aws --endpoint-url https://store.example s3 cp best.pt s3://lab/best.pt --acl private
aws s3 cp best.pt --recursive s3://lab/ --sse aws:kms
aws s3 cp s3://lab/last.pt s3://lab/best.pt
aws s3 sync download s3://lab/download --delete
aws s3 mv s3://lab/best.pt best.pt
aws s3 rm s3://lab/runs --recursive
aws ec2 stop-instances --instance-ids 1
gsutil -m cp -r out gs://lab/out
azcopy copy best.pt https://lab.example/best.pt
az storage blob upload -f best.pt
rclone sync out drive:out
scp best.pt user@login.example:
rsync -a --delete out/ login:out/
rsync -a --remove-source-files login:data .
hdfs dfs -put best.pt /runs
hf upload lab/model out
scontrol requeue 12
git -C out push origin main
sbatch next.sh
shutdown -h now
"""


@pytest.mark.parametrize(("commands", "expected"), [(READING, True), (WRITING, False)], ids=["reading", "writing"])
def test_only_commands_that_read_may_run(commands, expected):
    lines = [shlex.split(line) for line in commands.strip().splitlines()]
    assert [words for words in lines if only_reads(words[0], words[1:]) != expected] == []
