# Written by generate.py from proto/keylane/v1/cluster.proto. Do not edit.
# ruff: noqa
# fmt: off
from .pool import define

define(
    globals(),
    b'\n\x18keylane/v1/cluster.proto\x12\nkeylane.v1\x1a\x1egoogle/protobuf/duration'
    b'.proto"\xc8\x02\n\x06Member\x12\x0e\n\x02id\x18\x01 \x01(\tR\x02id\x12\x18\n\x07address\x18\x02 \x01(\tR\x07address\x12+\n\x04r'
    b'ole\x18\x03 \x01(\x0e2\x17.keylane.v1.Member.RoleR\x04role\x12\x17\n\x07in_sync\x18\x04 \x01(\x08R\x06inSyn'
    b'c\x12\x15\n\x03lag\x18\x05 \x01(\x04H\x00R\x03lag\x88\x01\x01\x123\n\x07silence\x18\x06 \x01(\x0b2\x19.google.protobuf.Dura'
    b'tionR\x07silence\x12\x1d\n\x07version\x18\x07 \x01(\rH\x01R\x07version\x88\x01\x01"O\n\x04Role\x12\x14\n\x10ROLE_UNS'
    b'PECIFIED\x10\x00\x12\x0f\n\x0bROLE_LEADER\x10\x01\x12\x0e\n\nROLE_VOTER\x10\x02\x12\x10\n\x0cROLE_LEARNER\x10\x03B\x06\n'
    b'\x04_lagB\n\n\x08_version"\x13\n\x11GetClusterRequest"\x9a\x01\n\x12GetClusterResponse\x12\x0e\n'
    b'\x02id\x18\x01 \x01(\tR\x02id\x12\x12\n\x04term\x18\x02 \x01(\x04R\x04term\x12,\n\x07members\x18\x03 \x03(\x0b2\x12.keylane.v1.'
    b'MemberR\x07members\x12\x18\n\x07problem\x18\x04 \x01(\tR\x07problem\x12\x18\n\x07version\x18\x05 \x01(\rR\x07vers'
    b'ion",\n\x10AddMemberRequest\x12\x18\n\x07address\x18\x01 \x01(\tR\x07address"\x13\n\x11AddMemberRe'
    b'sponse"/\n\x13RemoveMemberRequest\x12\x18\n\x07address\x18\x01 \x01(\tR\x07address"\x16\n\x14Remov'
    b'eMemberResponse"5\n\x19TransferLeadershipRequest\x12\x18\n\x07address\x18\x01 \x01(\tR\x07a'
    b'ddress"4\n\x1aTransferLeadershipResponse\x12\x16\n\x06leader\x18\x01 \x01(\tR\x06leader"*\n\x12'
    b'LocateQueueRequest\x12\x14\n\x05queue\x18\x01 \x01(\tR\x05queue"/\n\x13LocateQueueResponse\x12'
    b'\x18\n\x07leaders\x18\x01 \x03(\tR\x07leaders"\xd9\x01\n\x05Shard\x12\x16\n\x06number\x18\x01 \x01(\rR\x06number\x12\x1b\n\x06l'
    b'eader\x18\x02 \x01(\tH\x00R\x06leader\x88\x01\x01\x12\x16\n\x06voters\x18\x03 \x03(\tR\x06voters\x12\x1a\n\x08learners\x18\x04 \x03'
    b'(\tR\x08learners\x12\x10\n\x03lag\x18\x05 \x01(\x04R\x03lag\x12\x18\n\x07planned\x18\x06 \x03(\tR\x07planned\x12\x18\n\x07sett'
    b'led\x18\x07 \x01(\x08R\x07settled\x12\x16\n\x06queues\x18\x08 \x01(\rR\x06queuesB\t\n\x07_leader"\x13\n\x11ListSha'
    b'rdsRequest"Y\n\x12ListShardsResponse\x12)\n\x06shards\x18\x01 \x03(\x0b2\x11.keylane.v1.Sh'
    b'ardR\x06shards\x12\x18\n\x07drained\x18\x02 \x03(\tR\x07drained">\n\x10RebalanceRequest\x12\x14\n\x05dra'
    b'in\x18\x01 \x01(\tR\x05drain\x12\x14\n\x05apply\x18\x02 \x01(\x08R\x05apply"@\n\x11RebalanceResponse\x12+\n\x05mo'
    b'ves\x18\x01 \x03(\x0b2\x15.keylane.v1.ShardMoveR\x05moves"Q\n\tShardMove\x12\x16\n\x06number\x18\x01'
    b' \x01(\rR\x06number\x12\x16\n\x06before\x18\x02 \x03(\tR\x06before\x12\x14\n\x05after\x18\x03 \x03(\tR\x05after2\xc6\x04\n\x0eC'
    b'lusterService\x12K\n\nGetCluster\x12\x1d.keylane.v1.GetClusterRequest\x1a\x1e.key'
    b'lane.v1.GetClusterResponse\x12H\n\tAddMember\x12\x1c.keylane.v1.AddMemberRe'
    b'quest\x1a\x1d.keylane.v1.AddMemberResponse\x12Q\n\x0cRemoveMember\x12\x1f.keylane.v'
    b'1.RemoveMemberRequest\x1a .keylane.v1.RemoveMemberResponse\x12c\n\x12Trans'
    b'ferLeadership\x12%.keylane.v1.TransferLeadershipRequest\x1a&.keylane.v'
    b'1.TransferLeadershipResponse\x12N\n\x0bLocateQueue\x12\x1e.keylane.v1.LocateQ'
    b'ueueRequest\x1a\x1f.keylane.v1.LocateQueueResponse\x12K\n\nListShards\x12\x1d.key'
    b'lane.v1.ListShardsRequest\x1a\x1e.keylane.v1.ListShardsResponse\x12H\n\tReb'
    b'alance\x12\x1c.keylane.v1.RebalanceRequest\x1a\x1d.keylane.v1.RebalanceRespo'
    b'nseb\x06proto3'
)
